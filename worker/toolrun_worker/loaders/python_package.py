"""Loads a package whose `function.py` defines `AgentSpaceV1Tool`. One instance of that class serves every call."""

from __future__ import annotations

import sys
from importlib import import_module
from inspect import isasyncgenfunction, iscoroutinefunction
from typing import Any

from toolrun_worker.arguments import SchemaValidator, parse_arguments_by_schema
from toolrun_worker.errors import ToolLoadError
from toolrun_worker.loaded_tool import LoadedTool
from toolrun_worker.loaders.missing_modules import load_with_import_suggestion
from toolrun_worker.protocol.load_specs import PackageSignature, PythonPackageSpec

_IMPORT_SUGGESTION = (
    "Declare the package that provides it in code/requirements.txt, or with `--with` (`requirements=` in Python)"
)


def load_tools(spec: PythonPackageSpec, max_output_bytes: int) -> dict[str, LoadedTool]:
    """Import `function.py` from `spec.code_directory`, and instantiate its `AgentSpaceV1Tool`."""
    sys.path.insert(0, spec.code_directory)
    return load_with_import_suggestion(lambda: _create_tools(spec), _IMPORT_SUGGESTION)


class LoadedPackageTool(LoadedTool):
    """Base class of Python and binary package tools, whose description and schema come from the package record."""

    def __init__(self, signature: PackageSignature) -> None:
        self.signature = signature
        self.validate_input = SchemaValidator(signature.input_schema, signature.validator_directory)

    def parse_string_arguments(self, string_arguments: dict[str, str]) -> dict[str, Any]:
        return parse_arguments_by_schema(string_arguments, self.signature.input_schema)

    def describe_tool(self) -> dict[str, Any]:
        return {"description": self.signature.description, "input_schema": self.signature.input_schema}


class LoadedPythonPackageTool(LoadedPackageTool):
    """Validates input, and passes it to `execute` or `execute_command` of an `AgentSpaceV1Tool` instance."""

    def __init__(self, instance: Any, signature: PackageSignature) -> None:
        super().__init__(signature)
        self._instance = instance
        self._command_validators = {
            name: SchemaValidator(schema, signature.validator_directory)
            for name, schema in signature.command_schemas.items()
        }
        self.is_async = iscoroutinefunction(instance.execute) or isasyncgenfunction(instance.execute)

    def call_tool(self, arguments: dict[str, Any]) -> object:
        self.validate_input(arguments)
        return self._instance.execute(arguments)

    def run_command(self, name: str, data: Any) -> object:
        if not hasattr(self._instance, "execute_command"):
            return super().run_command(name, data)
        data = {} if data is None else data
        if name in self._command_validators:
            self._command_validators[name](data)
        return self._instance.execute_command(name, data)


def _create_tools(spec: PythonPackageSpec) -> dict[str, LoadedTool]:
    module = import_module("function")
    if not hasattr(module, "AgentSpaceV1Tool"):
        raise ToolLoadError("code/function.py must define the class `AgentSpaceV1Tool`")
    instance = module.AgentSpaceV1Tool(spec.record["tool_id"], spec.record)
    if not callable(getattr(instance, "execute", None)):
        raise ToolLoadError("`AgentSpaceV1Tool` must have the method `execute(self, input_data)`")
    return {spec.name: LoadedPythonPackageTool(instance, spec.signature)}
