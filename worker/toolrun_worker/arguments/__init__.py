"""Validation of a tool's arguments, conversion to its annotated types, and generation of its JSON Schema.

Each annotation becomes one `Converter`, which both converts values and builds the schema, so the two stay consistent.

    function_tool         The `LoadedTool` for a Python callable; the entry point of this package.
    converter_factory     Builds the converter for an annotation.
    collection_types      Builds the converter for the annotation of a standard collection.
    converters            The `Converter` base class, and converters for unions, enums and named types.
    scalars               Converters for numbers, strings, dates and other single values.
    containers            Converters for lists, sets, tuples, dicts and records.
    constraints           Bounds, lengths, patterns and descriptions from `Annotated` metadata.
    records *             Converters for dataclasses, attrs classes, structs, `TypedDict` and `NamedTuple`.
    third_party *         Converters for the types of pydantic, numpy, pandas and polars.
    pydantic_arguments *  The converter for a pydantic model that declares all of a tool's arguments.
    schema_validation     Validates arguments against a declared JSON Schema.
    string_arguments      Parses the command line's `key=value` arguments.
    signatures            The parameters and docstring of a callable, including one behind decorators.
    parameters            The declared parameters and the wrapper chain of a callable.
    decorators *          Merges a wrapper's parameters with those of the function that it decorates.
    forwarding *          Static analysis of how a wrapper passes on its arguments.
    annotations           Reads and resolves annotations.
    type_checking *       Loads the names that a module binds under `if TYPE_CHECKING:`.
    sources *             Syntax trees of loaded modules and functions.

Few tools need the modules marked with `*`. They are imported inside functions, as are rarely used standard modules,
so that the fork server starts without them.
"""

from toolrun_worker.arguments.function_tool import LoadedFunctionTool
from toolrun_worker.arguments.schema_validation import SchemaValidator
from toolrun_worker.arguments.string_arguments import parse_arguments_by_schema

__all__ = ["LoadedFunctionTool", "SchemaValidator", "parse_arguments_by_schema"]
