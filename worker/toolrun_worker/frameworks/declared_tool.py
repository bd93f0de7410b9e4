"""`DeclaredTool`: adds a framework's declarations and result types to a loaded function."""

from __future__ import annotations

from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from msgspec.structs import replace

from toolrun_worker.frameworks import is_any_framework_imported
from toolrun_worker.frameworks.adapter import Registration
from toolrun_worker.frameworks.declarations import RegistrationIndex, merge_declarations
from toolrun_worker.frameworks.results import build_model_result, check_result
from toolrun_worker.frameworks.unwrapping import create_tool_object
from toolrun_worker.loaded_tool import LoadedTool
from toolrun_worker.protocol.declarations import ModelResult, ToolDeclaration


class DeclaredTool(LoadedTool):
    """Wraps `loaded_tool`, which calls the function or tool object `tool` that is listed as `name`."""

    def __init__(self, loaded_tool: LoadedTool, tool: Any, name: str, index: RegistrationIndex) -> None:
        self._loaded_tool, self._name, self._index = loaded_tool, name, index
        self._tool = create_tool_object(tool)
        self._registrations: list[Registration] | None = None
        self._has_model_results = is_any_framework_imported()
        self.is_async = loaded_tool.is_async
        if not self._has_model_results:
            # No result can have a framework's type, so a call need not pass through this class.
            self.call_tool = loaded_tool.call_tool  # type: ignore[method-assign]

    def call_tool(self, arguments: dict[str, Any]) -> object:
        result = self._loaded_tool.call_tool(arguments)
        if isinstance(result, CoroutineType):
            return self._await_and_check(result)
        check_result(result, self._tool)
        return result

    def call_tool_for_model(self, arguments: dict[str, Any]) -> object:
        result = self.call_tool(arguments)
        is_async = isinstance(result, (CoroutineType, AsyncGeneratorType))
        return self._await_model_result(result) if is_async else self._build_model_result(result)

    def get_declaration(self) -> ToolDeclaration:
        self._registrations = self._index.find_registrations(self._tool, self._name)
        return replace(merge_declarations(self._registrations), has_model_results=self._has_model_results)

    def parse_string_arguments(self, string_arguments: dict[str, str]) -> dict[str, Any]:
        return self._loaded_tool.parse_string_arguments(string_arguments)

    def describe_tool(self) -> dict[str, Any]:
        return self._loaded_tool.describe_tool()

    async def _await_and_check(self, coroutine: Any) -> object:
        result = await coroutine
        check_result(result, self._tool)
        return result

    async def _await_model_result(self, result: Any) -> ModelResult:
        result = await result if isinstance(result, CoroutineType) else result
        is_generator = isinstance(result, AsyncGeneratorType)
        return self._build_model_result([item async for item in result] if is_generator else result)

    def _build_model_result(self, result: object) -> ModelResult:
        result = list(result) if isinstance(result, GeneratorType) else result
        parts = check_result(result, self._tool)
        model_result = build_model_result(result, parts)
        # The worker that sent the declaration may have been another one.
        if self._registrations is None:
            self.get_declaration()
        for registration in self._registrations or ():
            if registration.build_structured_content and not parts:
                return replace(model_result, structured_content=registration.build_structured_content(result))
        return model_result
