"""The `LoadedTool` for a Python callable.

Arguments are validated and converted before the call, so any exception from the call is attributed to the tool.

A parameter is *deferred* while its annotation needs a `TYPE_CHECKING` statement that has not been executed. The
statement is executed when a call first passes that parameter, or when the schema is requested.
"""

from __future__ import annotations

import typing
from collections.abc import Callable, Collection
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from toolrun_worker import denial_tracking
from toolrun_worker.arguments import signatures
from toolrun_worker.arguments.annotations import AnnotationScope, get_unpacked_type, skip_type_checking
from toolrun_worker.arguments.collection_types import build_tuple_converter
from toolrun_worker.arguments.containers import (
    NO_DEFAULT,
    DictConverter,
    ListConverter,
    RecordConverter,
    RecordField,
    TupleConverter,
    build_unknown_name_error,
    copy_default,
)
from toolrun_worker.arguments.converter_factory import ConverterFactory
from toolrun_worker.arguments.converters import (
    ANY_CONVERTER,
    ConversionError,
    JsonSchema,
    SchemaDefinitions,
    unwrap_named_converter,
)
from toolrun_worker.arguments.parameters import (
    POSITIONAL_KINDS,
    POSITIONAL_ONLY,
    POSITIONAL_OR_KEYWORD,
    VAR_KEYWORD,
    VAR_POSITIONAL,
    VARIADIC_KINDS,
    Parameter,
    get_outer_parameters,
    get_wrapper_chain,
)
from toolrun_worker.arguments.schema_validation import SchemaValidator
from toolrun_worker.arguments.string_arguments import (
    NULL_TEXT,
    coerce_scalar_strings,
    parse_arguments_by_schema,
    replace_null_text,
)
from toolrun_worker.errors import InvalidArgumentsError, ToolLoadError
from toolrun_worker.loaded_tool import LoadedTool
from toolrun_worker.protocol.messages import MAX_TARGET_BYTES, DeniedAccess

if TYPE_CHECKING:
    from toolrun_worker.arguments.pydantic_arguments import ModelArgumentsConverter

# The name of a field in the record of arguments. None represents all undeclared keywords that `**kwargs` accepts.
_FieldKey = str | None


class LoadedFunctionTool(LoadedTool):
    """Validates and converts arguments, and calls `function` with them.

    Args:
        function: Any callable.
        injected_names: The parameters that a caller cannot pass.
        supplied_names: The injected parameters whose values `create_supplied_values` returns. The others must have a
            default, or be supplied by a wrapper of `function`.
        create_supplied_values: Called with the arguments of each call, if there are `supplied_names`.
        schema: A declared JSON Schema. It is reported instead of the inferred schema, and arguments are validated
            against it before they are converted.
        validator_directory: The directory of the library that validates against `schema`.
        model: A declared pydantic model, which replaces the annotations for conversion and for the inferred schema.
        description: A description to report instead of the docstring.
    """

    def __init__(
        self,
        function: Callable[..., object],
        *,
        injected_names: Collection[str] = (),
        supplied_names: Collection[str] = (),
        create_supplied_values: Callable[[dict[str, Any]], dict[str, object]] | None = None,
        schema: JsonSchema | None = None,
        validator_directory: str = "",
        model: type | None = None,
        description: str | None = None,
    ) -> None:
        self._function, self._injected_names = function, injected_names
        self._create_supplied_values = create_supplied_values if supplied_names else None
        self._declared_schema, self._description = schema, description
        self._schema_validator = None if schema is None else SchemaValidator(schema, validator_directory)
        self._wrapper_chain = get_wrapper_chain(function)
        self.is_async = signatures.is_async(self._wrapper_chain)

        parameters = [
            parameter
            for parameter in signatures.get_parameters(function)
            if parameter.name not in injected_names or parameter.name in supplied_names
        ]
        # Copy the defaults, because `_build_converters` may run again after a call has modified a mutable default.
        self._parameters = [
            parameter._replace(default=copy_default(parameter.default))
            for parameter in parameters
            if parameter.name not in supplied_names
        ]
        self._positional_parameters = [parameter for parameter in parameters if parameter.kind in POSITIONAL_KINDS]
        remaining_names = [name for name in injected_names if name not in supplied_names]
        self._unsupplied_names = _list_unsupplied_names(function, remaining_names) if remaining_names else []
        self._model_converter: ModelArgumentsConverter | None = None
        if model is not None:
            from toolrun_worker.arguments import pydantic_arguments

            self._model_converter = pydantic_arguments.ModelArgumentsConverter(model)
        self._reported_keys: set[_FieldKey] = set()
        # The parameters whose annotations may execute `TYPE_CHECKING` statements.
        self._requested_names: set[str] = set()
        self._build_converters()

    @property
    def has_deferred_parameters(self) -> bool:
        """Whether any annotation needs a `TYPE_CHECKING` statement that has not been executed."""
        return bool(self._deferred_parameters)

    @property
    def parameter_names(self) -> Collection[str]:
        """The names of the declared arguments that a caller can pass."""
        return self._record_converter.fields.keys()

    def call_tool(self, arguments: dict[str, Any]) -> object:
        # Fast path: no argument needs conversion, and none is missing.
        if self._has_fast_path:
            passthrough_types = self._passthrough_types
            for name in arguments:
                if name in passthrough_types and type(arguments[name]) in passthrough_types[name]:
                    continue
                if name not in self._container_checks or not self._container_checks[name](arguments[name]):
                    break
            else:
                if len(arguments) == self._field_count or arguments.keys() >= self._required_names:
                    return self._function(**arguments)
        if self._unsupplied_names:
            quoted_names = ", ".join(map(repr, self._unsupplied_names))
            raise ToolLoadError(f"only the tool's framework can supply {quoted_names}. Give the parameter a default")
        if self._deferred_parameters:
            self._resolve_deferred_parameters(arguments)
        if self._unreported_warnings:
            self._report_warnings(arguments)
        if NULL_TEXT in arguments.values():
            arguments = replace_null_text(arguments, self._declared_schema or self._build_inferred_schema())
        if self._schema_validator:
            arguments = coerce_scalar_strings(arguments, self._declared_schema)
            self._schema_validator(arguments)
        supplied_values = self._create_supplied_values(arguments) if self._create_supplied_values else {}
        try:
            keywords = self._convert_arguments(arguments, supplied_values) | supplied_values
        except ConversionError as error:
            raise InvalidArgumentsError(str(error)) from None
        positional_arguments = [] if self._accepts_all_by_keyword else self._pop_positional_arguments(keywords)
        return self._function(*positional_arguments, **keywords)

    def parse_string_arguments(self, string_arguments: dict[str, str]) -> dict[str, Any]:
        """Parse each string by its parameter's annotation, or by the declared schema if the parameter is untyped."""
        self._resolve_deferred_parameters(string_arguments)
        inferred_schema = self._build_inferred_schema()
        arguments = parse_arguments_by_schema(string_arguments, inferred_schema)
        if self._declared_schema is not None:
            untyped_arguments = {
                name: string
                for name, string in string_arguments.items()
                if inferred_schema["properties"].get(name, {}).keys() <= {"default", "description"}
            }
            arguments |= parse_arguments_by_schema(untyped_arguments, self._declared_schema)
        return arguments

    def describe_tool(self) -> dict[str, Any]:
        """Return `description`, `input_schema` and any `warnings`.

        For an inferred schema, also return `docstring`, from which the host extracts the parameter descriptions.
        """
        if self._deferred_parameters:
            self._requested_names.update(self._deferred_parameters.values())
            self._build_converters()
        docstring = signatures.get_docstring(self._wrapper_chain) or signatures.get_decorated_docstring(self._function)
        response: dict[str, Any] = {"description": self._description or docstring}
        if self._warnings:
            function_name = getattr(self._wrapper_chain[-1], "__name__", "the tool")
            response["warnings"] = [
                f"In `{function_name}`, {_format_warning(key, reason)}"
                for key, reasons in self._warnings.items()
                for reason in reasons
            ]
        if self._declared_schema is not None:
            return response | {"input_schema": self._declared_schema}
        response["input_schema"] = self._build_inferred_schema()
        return response | {"docstring": docstring} if docstring else response

    def _build_converters(self) -> None:
        """Build the converters of the parameters, and the state that `call_tool` derives from them."""
        record_converter, warnings, deferred_parameters = _build_record_converter(
            self._parameters, AnnotationScope.from_owner(self._wrapper_chain[-1]), self._requested_names
        )
        self._record_converter = record_converter
        self._warnings = {} if self._model_converter else warnings
        self._deferred_parameters = {} if self._model_converter else deferred_parameters
        self._unreported_warnings = {
            key: reasons for key, reasons in self._warnings.items() if key not in self._reported_keys
        }
        self._var_positional_name = next(
            (
                parameter.name
                for parameter in self._parameters
                if parameter.kind is VAR_POSITIONAL and parameter.name in record_converter.fields
            ),
            None,
        )
        self._accepts_all_by_keyword = not self._var_positional_name and all(
            parameter.kind is POSITIONAL_OR_KEYWORD for parameter in self._positional_parameters
        )
        self._has_fast_path = self._accepts_all_by_keyword and not (
            self._schema_validator
            or self._model_converter
            or self._unsupplied_names
            or self._create_supplied_values
            or record_converter.default_factories
        )
        # A field that is deferred or has an unreported warning is omitted, so that passing it takes the slow path.
        self._passthrough_types = {
            name: field.converter.passthrough_types
            for name, field in record_converter.fields.items()
            if name not in self._unreported_warnings and name not in deferred_parameters
        }
        # Not for subclasses, which return another type.
        self._container_checks = {
            name: converter.is_passthrough_container
            for name in self._passthrough_types
            if type(converter := record_converter.fields[name].converter) is ListConverter
            or type(converter) is DictConverter
        }
        self._field_count, self._required_names = len(record_converter.fields), record_converter.required_names

    def _resolve_deferred_parameters(self, arguments: dict[str, Any]) -> None:
        """Resolve the deferred parameters in `arguments`, except where both the value and the default are None."""
        fields = self._record_converter.fields
        passed_keys = {
            name if name in fields else None
            for name, value in arguments.items()
            if not (value is None and name in fields and fields[name].default is None)
        }
        if names := {self._deferred_parameters[key] for key in passed_keys if key in self._deferred_parameters}:
            self._requested_names |= names
            self._build_converters()

    def _report_warnings(self, arguments: dict[str, Any]) -> None:
        """Send each parameter's warnings to the host once, in the first call that passes it a value other than None."""
        fields = self._record_converter.fields
        for name, value in arguments.items():
            key = name if name in fields else None
            if value is not None and key in self._unreported_warnings:
                self._reported_keys.add(key)
                for reason in self._unreported_warnings.pop(key):
                    encoded_warning = _format_warning(key, reason).encode(errors="replace")
                    denial_tracking.record_denial(DeniedAccess("warning", encoded_warning[:MAX_TARGET_BYTES]))
                if key is not None:
                    self._passthrough_types[key] = fields[key].converter.passthrough_types

    def _convert_arguments(self, arguments: dict[str, Any], supplied_values: dict[str, object]) -> dict[str, Any]:
        record_converter = self._record_converter
        for name in self._injected_names:
            if name in arguments:
                raise build_unknown_name_error("argument", name, record_converter.fields)
        if self._model_converter is None:
            return typing.cast("dict[str, Any]", record_converter.convert_value(arguments, True))
        # The model may declare an injected parameter as a required field.
        model_input = arguments | {
            name: value for name, value in supplied_values.items() if name in self._model_converter.field_names
        }
        keywords = {
            name: value
            for name, value in self._model_converter.convert_value(model_input, True).items()
            # Drop the default of a model field that the caller did not pass and the function does not accept.
            if name not in self._injected_names
            and (name in record_converter.fields or name in arguments or record_converter.extra_converter)
        }
        record_converter.validate_field_names(keywords)
        return {
            name: default_factory()
            for name, default_factory in record_converter.default_factories.items()
            if name not in keywords
        } | keywords

    def _pop_positional_arguments(self, keywords: dict[str, Any]) -> list[Any]:
        """Remove from `keywords` the arguments that must be passed by position, and return them in order."""
        variadic_values = keywords.pop(self._var_positional_name, ()) if self._var_positional_name else ()
        parameters = [
            parameter
            for parameter in self._positional_parameters
            if variadic_values or parameter.kind is POSITIONAL_ONLY
        ]
        # An omitted parameter needs its default passed explicitly only if another positional argument follows it.
        while parameters and not variadic_values and parameters[-1].name not in keywords:
            parameters.pop()
        return [*(keywords.pop(parameter.name, parameter.default) for parameter in parameters), *variadic_values]

    def _build_inferred_schema(self) -> JsonSchema:
        definitions = SchemaDefinitions()
        schema = (self._model_converter or self._record_converter).build_schema(definitions)
        if self._model_converter:
            properties = schema["properties"].items()
            schema["properties"] = {
                name: subschema for name, subschema in properties if name not in self._injected_names
            }
            schema["required"] = [name for name in schema.get("required", ()) if name not in self._injected_names]
        return schema | {"$defs": definitions.schemas} if definitions.schemas else schema


def _build_record_converter(
    parameters: list[Parameter], default_scope: AnnotationScope, requested_names: Collection[str]
) -> tuple[RecordConverter, dict[_FieldKey, list[str]], dict[_FieldKey, str]]:
    """Build the converter for the dict of arguments. Only `requested_names` may execute `TYPE_CHECKING` statements.

    Returns:
        The converter, the warnings of each field, and the name of the parameter that declares each deferred field.
        An unpacked `**kwargs` parameter declares several fields.
    """
    factory, extra_converter = ConverterFactory(), None
    fields: dict[str, RecordField] = {}
    warnings: dict[_FieldKey, list[str]] = {}
    deferred_parameters: dict[_FieldKey, str] = {}
    has_var_keyword = bool(parameters) and parameters[-1].kind is VAR_KEYWORD
    for name, kind, default, annotation, owner in parameters:
        scope = AnnotationScope.from_owner(owner) if owner else default_scope
        field_keys: list[_FieldKey] = [name]
        with nullcontext(()) if name in requested_names else skip_type_checking() as skipped_statements:
            if kind is VAR_KEYWORD:
                kwargs_converter = _build_kwargs_converter(factory, *scope.resolve_annotation(annotation))
                fields |= kwargs_converter.fields
                extra_converter = kwargs_converter.extra_converter
                field_keys = [*kwargs_converter.fields, None]
            elif kind is not VAR_POSITIONAL:
                fields[name] = factory.build_field(annotation, scope, default)
            else:
                annotation, scope = scope.resolve_annotation(annotation)
                if get_unpacked_type(annotation) is not None:
                    converter = build_tuple_converter(factory, [annotation], scope)
                    fields[name] = RecordField(
                        converter, is_required=isinstance(converter, TupleConverter) and converter.min_length > 0
                    )
                # `*args` next to `**kwargs` is usually only forwarded. It gets no field, so "args" can be a keyword.
                elif not (name == "args" and has_var_keyword):
                    fields[name] = RecordField(
                        ListConverter(factory.build_converter(annotation, scope)), is_required=False
                    )
        if skipped_statements:
            deferred_parameters |= dict.fromkeys(field_keys, name)
            # The factory has cached incomplete converters, which other parameters must not reuse.
            factory = ConverterFactory()
        elif factory.warnings:
            warnings |= {key: list(dict.fromkeys(factory.warnings)) for key in field_keys}
            factory.warnings.clear()
    return RecordConverter(fields, extra_converter, "argument"), warnings, deferred_parameters


def _build_kwargs_converter(factory: ConverterFactory, annotation: Any, scope: AnnotationScope) -> RecordConverter:
    """Build the converter for the keywords that `**kwargs: annotation` accepts."""
    unpacked_type = get_unpacked_type(annotation)
    if unpacked_type is None:
        return RecordConverter({}, factory.build_converter(annotation, scope))
    converter = unwrap_named_converter(factory.build_converter(unpacked_type, scope))
    if isinstance(converter, RecordConverter):
        return converter
    return RecordConverter({}, converter if converter is ANY_CONVERTER else factory.build_converter(annotation, scope))


def _format_warning(key: _FieldKey, reason: str) -> str:
    subject = "the keyword arguments are" if key is None else f"argument {key!r} is"
    return f"{subject} not fully checked or converted: {reason}"


def _list_unsupplied_names(function: Any, injected_names: Collection[str]) -> list[str]:
    """Return the injected parameters that `function` still requires, because no wrapper or default supplies them."""
    return [
        parameter.name
        for parameter in get_outer_parameters(function)
        if parameter.name in injected_names and parameter.default is NO_DEFAULT
        if parameter.kind not in VARIADIC_KINDS
    ]
