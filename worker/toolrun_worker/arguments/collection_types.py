"""Construction of the converters for the standard collections, including tuples with unpacked parts.

The caller passes the `ConverterFactory` that builds the converters of the items.
"""

from __future__ import annotations

import collections
import typing
from collections import abc
from collections.abc import Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from toolrun_worker.arguments.annotations import AnnotationScope, get_unpacked_type
from toolrun_worker.arguments.containers import DictConverter, ListConverter, SetConverter, TupleConverter
from toolrun_worker.arguments.converters import ANY_CONVERTER, Converter, FactoryConverter, unwrap_named_converter
from toolrun_worker.arguments.scalars import INTEGER_CONVERTER

if TYPE_CHECKING:
    from toolrun_worker.arguments.converter_factory import ConverterFactory

# A tool receives a built-in list or dict for these types.
_LIST_TYPES = (list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable)
_DICT_TYPES = (dict, abc.Mapping, abc.MutableMapping, collections.defaultdict)
BUILTIN_COLLECTION_TYPES = (*_LIST_TYPES, *_DICT_TYPES)
# A tool receives an instance of these types, constructed from a dict.
_CONSTRUCTED_MAPPING_TYPES = (collections.OrderedDict, collections.ChainMap, MappingProxyType)


def build_collection_converter(
    factory: ConverterFactory, origin: Any, type_arguments: Sequence[Any], scope: AnnotationScope
) -> Converter | None:
    """Handle the standard collections. Return None for any other `origin`."""
    # For a mapping, `item_converter` converts the keys.
    item_converter, value_converter, *_ = [
        *(factory.build_converter(argument, scope) for argument in type_arguments),
        ANY_CONVERTER,
        ANY_CONVERTER,
    ]
    if origin in _LIST_TYPES:
        return ListConverter(item_converter)
    if origin in _DICT_TYPES:
        return DictConverter(item_converter, value_converter)
    if origin in (set, abc.Set, abc.MutableSet):
        return SetConverter(item_converter)
    if origin is frozenset:
        return FactoryConverter(SetConverter(item_converter), frozenset)
    if origin in (tuple, collections.deque):
        return FactoryConverter(ListConverter(item_converter), origin)
    if origin in (abc.Iterator, abc.Generator):
        return FactoryConverter(ListConverter(item_converter), lambda items: (item for item in items))
    if origin is collections.Counter:
        return FactoryConverter(DictConverter(item_converter, INTEGER_CONVERTER), origin)
    if origin in _CONSTRUCTED_MAPPING_TYPES or (origin.__module__, origin.__name__) == ("builtins", "frozendict"):
        return FactoryConverter(DictConverter(item_converter, value_converter), origin)
    return None


def build_tuple_converter(
    factory: ConverterFactory, type_arguments: Sequence[Any], scope: AnnotationScope
) -> TupleConverter | FactoryConverter:
    """Build the converter for `tuple[*type_arguments]`, in which any argument may be unpacked."""
    if ... in type_arguments:
        return FactoryConverter(ListConverter(factory.build_converter(type_arguments[0], scope)), tuple)
    return build_tuple_items(factory, type_arguments, scope)


def build_tuple_items(
    factory: ConverterFactory, type_arguments: Sequence[Any], scope: AnnotationScope
) -> TupleConverter:
    """Build the converter that has one position for each of `type_arguments`, or several for an unpacked one."""
    leading: list[Converter] = []
    trailing: list[Converter] = []
    variadic: Converter | None = None
    # On Python 3.10, `Tuple[()]` has the type argument `()`.
    for argument in (argument for argument in type_arguments if argument != ()):
        segment = _build_unpacked(factory, argument, scope) or TupleConverter(
            [factory.build_converter(argument, scope)], 1
        )
        (trailing if variadic else leading).extend(segment.leading_converters)
        if variadic and segment.variadic_converter:
            variadic = factory.report_unchecked("a tuple annotation has two unbounded parts. Keep only one")
        variadic = variadic or segment.variadic_converter
        trailing += segment.trailing_converters
    return TupleConverter(leading, len(leading) + len(trailing), variadic, trailing)


def _build_unpacked(factory: ConverterFactory, annotation: Any, scope: AnnotationScope) -> TupleConverter | None:
    """Handle an unpacked tuple or `TypeVarTuple`. Return None if `annotation` is not unpacked."""
    if isinstance(annotation, (str, typing.ForwardRef)):
        annotation, scope = scope.resolve_annotation(annotation)
    unpacked_type = get_unpacked_type(annotation)
    if unpacked_type is None:
        return None
    if type(unpacked_type).__name__ == "TypeVarTuple":
        return typing.cast(
            TupleConverter, scope.type_variables.get(unpacked_type, TupleConverter([], 0, ANY_CONVERTER))
        )
    converter = unwrap_named_converter(factory.build_converter(unpacked_type, scope))
    if isinstance(converter, TupleConverter):
        return converter
    if isinstance(converter, FactoryConverter) and isinstance(converter.source_converter, ListConverter):
        return TupleConverter([], 0, converter.source_converter.item_converter)
    return TupleConverter([], 0, converter if converter is ANY_CONVERTER else factory.report_unsupported(annotation))
