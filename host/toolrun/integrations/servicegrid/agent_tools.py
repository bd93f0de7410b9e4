"""`AgentTools` and `OpenAIToolCaller`, which run a registry's tools and can let a model select one.

`openai` is an optional dependency, so it is imported inside the methods that use it.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, override

from toolrun.adapters.model_formats import add_missing_array_items, sanitize_function_names
from toolrun.adapters.pending_calls import find_pending_calls
from toolrun.discovery.search import ToolIndex
from toolrun.errors import InvalidArguments, SetupError, ToolrunError
from toolrun.integrations.servicegrid import stores
from toolrun.integrations.servicegrid.executors import Closeable, ToolsExecutionManager
from toolrun.permissions.redaction import Redactor
from toolrun.policy import Policy
from toolrun_runtimes.packages import PackageTool, spec_file
from toolrun_runtimes.packages.spec_file import PackageRecord
from toolrun_worker.errors import SerializationError
from toolrun_worker.protocol.load_specs import MODEL_INPUT_FIELD
from toolrun_worker.serialization import from_json, to_json
from toolrun_worker.serialization.normalization import normalize_value

DEFAULT_MODEL = "gpt-6-luna"

# Limits of the OpenAI API.
_MAX_TOOL_COUNT = 128
_MAX_DESCRIPTION_LENGTH = 1024


class ChoiceError(ToolrunError, RuntimeError, ValueError):
    """No tool could be selected for a prompt.

    It also derives from `RuntimeError` and `ValueError`, which programs written for ServiceGrid catch.
    """


class AgentTools(Closeable):
    """Runs the tools of a package registry in sandboxed workers. Leaving a `with` block calls `close`.

    Args:
        tools_db_url: The URL of the registry.
        openai_api_key: The API key of the model that selects tools. Without one, only local search is available.
        model_name: The model that selects tools. Defaults to `DEFAULT_MODEL`.
        openai_base_url: The URL of an OpenAI-compatible API.
        policy: The default permissions and limits.
        policies: Policies for individual tools, by tool ID.

    Attributes:
        executor: The `ToolsExecutionManager` that holds the loaded tools.
        tool_store: The tools that `add_tool_to_org` added.
        action_store: The actions that `create_action` created.

    Raises:
        SetupError: `openai_api_key` is passed, but the `openai` package is not installed.
    """

    def __init__(
        self,
        tools_db_url: str,
        openai_api_key: str | None = None,
        *,
        model_name: str | None = None,
        openai_base_url: str | None = None,
        policy: Policy | None = None,
        policies: Mapping[str, Policy] | None = None,
    ) -> None:
        self._selector = (
            _ModelToolSelector(openai_api_key, model_name or DEFAULT_MODEL, openai_base_url) if openai_api_key else None
        )
        self.executor = ToolsExecutionManager(tools_db_url, policy=policy, policies=policies)
        self.tool_store = stores.AgentAllowedToolStore()
        self.action_store = stores.AgentAllowedToolActionStore()
        self._has_added_tools = False
        self._loaded_tools_index: ToolIndex[PackageTool] | None = None

    def add(self, tool_id: str, parameters: Mapping[str, Any] | None = None) -> None:
        """Load a tool. After the first `add`, searches consider only loaded tools.

        Args:
            tool_id: The tool's ID in the registry.
            parameters: Overrides for the tool's `tool_parameters`. Ignored if the tool is already loaded.

        Raises:
            ToolNotFound: The registry has no such tool.
            SetupError: The tool cannot be downloaded, installed or started.
        """
        self.executor.get_default_instance(tool_id, parameters)
        self._has_added_tools = True

    def execute_tool_by_id(self, tool_id: str, input_data: Mapping[str, Any]) -> Any:
        """Call a tool, loading it first if necessary.

        Args:
            tool_id: The tool's ID in the registry.
            input_data: The tool's arguments.

        Returns:
            The tool's return value.

        Raises:
            ToolrunError: Loading or the call failed. See `Executor.run` for the subclasses.
        """
        return self.executor.get_default_instance(tool_id).execute(input_data)

    def execute_command(self, tool_id: str, command: str, data: Any = None) -> Any:
        """Send a management command to a tool, loading it first if necessary.

        Args:
            tool_id: The tool's ID in the registry.
            command: The command name.
            data: The command's argument.

        Returns:
            The command's return value.

        Raises:
            ToolrunError: Loading or the command failed. See `Executor.command` for the subclasses.
        """
        return self.executor.get_default_instance(tool_id).execute_command(command, data)

    def search_tool(self, prompt: str) -> str:
        """Select the best tool for a prompt, with the model or, without an API key, by local full-text search.

        Args:
            prompt: A description of the task.

        Returns:
            The tool ID.

        Raises:
            ChoiceError: No tool matches, or the model request failed or returned no valid tool call.
        """
        if self._selector:
            return self._select_tool(prompt, None, self._get_candidate_index())[0]
        if matches := self._get_candidate_index().search_tools(prompt, 1):
            return matches[0].name
        raise ChoiceError("no word of the prompt matches the name, description or tags of a tool")

    def search_and_execute_tool(self, prompt: str, input_dict: Mapping[str, Any] | None = None) -> Any:
        """Let the model select a tool and generate its arguments, then validate them and call the tool.

        Args:
            prompt: A description of the task.
            input_dict: Data from which the model generates the arguments. The field `tool_model` is passed directly
                to the tool, and never to the model.

        Returns:
            The tool's return value.

        Raises:
            ChoiceError: There is no API key, or the model request failed or returned no valid tool call.
            ToolrunError: Loading or the call failed. See `Executor.run` for the subclasses.
        """
        return self.execute_tool_by_id(*self._select_tool(prompt, input_dict, self._get_candidate_index()))

    def add_tool_to_org(self, tool_id: str, derived_from: str, mapping_org_id: str) -> bool:
        """Copy a tool's registry record to `tool_store`.

        Args:
            tool_id: The tool's ID in the registry.
            derived_from: The origin to record for the entry.
            mapping_org_id: The ID of the organization.

        Returns:
            False if the registry has no such tool or the store already contains it, otherwise True.
        """
        if (package := self.executor.source.fetch_tool(tool_id)) is None:
            return False
        org_fields = {"derived_from": derived_from, "mapping_org_id": mapping_org_id}
        return self.tool_store.create(stores.AgentAllowedTool.from_dict(package.record | org_fields))

    def create_action(
        self,
        action_type: str,
        tool_ids: Iterable[str],
        action_tags: Iterable[str],
        action_metadata: dict[str, Any],
        action_search_description: str,
        action_dsl: dict[str, Any],
        derived_from: str,
        mapping_org_id: str,
    ) -> bool:
        """Add an action, which is a named group of tools, to `action_store`.

        Args:
            action_type: The name of the action, unique within the organization.
            tool_ids: The IDs of its tools.
            action_tags: Search keywords.
            action_metadata: Arbitrary metadata.
            action_search_description: A description of the action.
            action_dsl: A workflow definition, which is stored but not interpreted.
            derived_from: The origin to record for the entry.
            mapping_org_id: The ID of the organization.

        Returns:
            False if a tool is not in `tool_store` or the action already exists, otherwise True.
        """
        action = stores.AgentAllowedToolAction(
            action_type,
            list(tool_ids),
            list(action_tags),
            action_metadata,
            action_search_description,
            action_dsl,
            derived_from,
            mapping_org_id,
        )
        return all(map(self.tool_store.get, action.mapped_tool_ids)) and self.action_store.create(action)

    @override
    def close(self) -> None:
        """Unload all tools and stop their workers."""
        self.executor.close()

    def _select_tool(
        self, prompt: str, input_dict: Mapping[str, Any] | None, index: ToolIndex[PackageTool]
    ) -> tuple[str, dict[str, Any]]:
        if self._selector is None:
            raise ChoiceError("generating a tool's arguments requires a model: pass `openai_api_key`")
        redactor = Redactor(self.executor.find_credentials(index.tools))
        return self._selector.select_tool(prompt, input_dict, index, redactor)

    def _get_candidate_index(self) -> ToolIndex[PackageTool]:
        """Return an index of the loaded tools, or of the whole registry if `add` was never called."""
        if not self._has_added_tools:
            return self._registry_index
        instances = list(self.executor.tool_instances.values())
        loaded_tools = list({instance["package"].name: instance["package"] for instance in instances}.values())
        if self._loaded_tools_index is None or self._loaded_tools_index.tools != loaded_tools:
            self._loaded_tools_index = ToolIndex(loaded_tools)
        return self._loaded_tools_index

    @cached_property
    def _registry_index(self) -> ToolIndex[PackageTool]:
        return ToolIndex(self.executor.source.list_definitions())


class OpenAIToolCaller(AgentTools):
    """An `AgentTools` that can also return the model's selection without running it.

    Args:
        registry_base_url: The URL of the registry.
        openai_api_key: The API key of the model that selects tools.
        model: The model name. Defaults to `DEFAULT_MODEL`.
        **options: Keyword arguments for `AgentTools`.
    """

    def __init__(self, registry_base_url: str, openai_api_key: str, model: str | None = None, **options: Any) -> None:
        options.setdefault("model_name", model)
        super().__init__(registry_base_url, openai_api_key, **options)

    def resolve(
        self, prompt: str, input_dict: Mapping[str, Any] | None = None, tools: Iterable[PackageRecord] | None = None
    ) -> tuple[str, dict[str, Any]]:
        """Let the model select a tool and generate its arguments, without calling the tool.

        Args:
            prompt: A description of the task.
            input_dict: Data from which the model generates the arguments.
            tools: The registry records to select from. Defaults to the same candidates as `search_tool`.

        Returns:
            The tool ID and the arguments, which are not yet validated.

        Raises:
            ChoiceError: The model request failed or returned no valid tool call.
        """
        if tools is None:
            return self._select_tool(prompt, input_dict, self._get_candidate_index())
        return self._select_tool(prompt, input_dict, ToolIndex(map(self.executor.source.build_definition, tools)))


class _ModelToolSelector:
    """Requests one tool call from a model, through an OpenAI-compatible API."""

    def __init__(self, api_key: str, model: str, base_url: str | None) -> None:
        try:
            import openai
        except ImportError:
            raise SetupError("to let a model select tools, install toolrun with the `openai` extra") from None
        self.client = openai.OpenAI(api_key=api_key, base_url=base_url, timeout=120)
        self.model = model

    def select_tool(
        self, prompt: str, input_dict: Mapping[str, Any] | None, index: ToolIndex[PackageTool], redactor: Redactor
    ) -> tuple[str, dict[str, Any]]:
        """Return the ID and the arguments of the tool that the model selects from `index`.

        The input field `tool_model` contains an API key, so the model can neither read nor set it. `redactor` is
        applied to the rest of the request.
        """
        if not index.tools:
            raise ChoiceError("there are no tools to select from. Add one, or publish one to the registry.")
        model_input = dict(input_dict or {})
        secret_input = (
            {MODEL_INPUT_FIELD: model_input.pop(MODEL_INPUT_FIELD)} if MODEL_INPUT_FIELD in model_input else {}
        )
        tools = _limit_candidates(prompt, index)
        tools_by_name = dict(zip(sanitize_function_names(tool.name for tool in tools), tools, strict=True))
        prompt = redactor.redact_value(prompt)
        if model_input:
            redacted_input = redactor.redact_value(normalize_value(model_input))
            input_json = json.dumps(from_json(to_json(redacted_input)), indent=2, ensure_ascii=False)
            prompt = f"{prompt}\n\nInput data (JSON):\n{input_json}"
        functions = [_build_function_schema(name, tool, redactor) for name, tool in tools_by_name.items()]
        name, arguments_json = self._request_tool_call(prompt, functions)
        if name not in tools_by_name:
            raise ChoiceError(f"the model selected {name!r:.80}, which is not a candidate tool. Try again.")
        try:
            arguments = from_json(arguments_json or "{}")
        except SerializationError:
            arguments = None
        tool_id = tools_by_name[name].name
        if not isinstance(arguments, dict):
            raise ChoiceError(f"the model's arguments for {tool_id!r} are not a JSON object. Try again.")
        arguments.pop(MODEL_INPUT_FIELD, None)
        return tool_id, arguments | secret_input

    def _request_tool_call(self, prompt: str, functions: list[Any]) -> tuple[str, str]:
        """Return the function name and the JSON arguments of the first tool call in the model's response."""
        import openai

        try:
            calls_by_format = find_pending_calls(self._send_request(prompt, functions))
        except (openai.OpenAIError, ValueError, InvalidArguments) as error:
            reason = str(error).replace(self.client.api_key, "***")
            raise ChoiceError(f"the request to the model failed: {reason:.500}") from None
        if not calls_by_format:
            raise ChoiceError(f"the model {self.model!r} returned no tool call. Use a model that supports tool calls.")
        call = next(iter(calls_by_format.values()))[0]
        if call.skip_reason:
            raise ChoiceError(f"the model's call of {call.name!r:.80} is incomplete: {call.skip_reason}. Try again.")
        return str(call.name), call.arguments

    def _send_request(self, prompt: str, functions: list[Any]) -> object:
        """Use Chat Completions, which every compatible server has, unless the server requires the Responses API."""
        import openai

        messages: list[Any] = [{"role": "user", "content": prompt}]
        try:
            return self.client.chat.completions.create(
                model=self.model,
                messages=messages,
                tools=functions,
                tool_choice="required",
                # The default model rejects function tools if reasoning is on. Other models may reject the parameter.
                reasoning_effort="none" if self.model == DEFAULT_MODEL else openai.omit,
            )
        except (openai.BadRequestError, openai.NotFoundError) as error:
            if "v1/responses" not in error.message:
                raise
        tools: list[Any] = [{"type": "function", **tool["function"], "strict": False} for tool in functions]
        return self.client.responses.create(
            model=self.model, input=messages, tools=tools, tool_choice="required", store=False
        )


def _limit_candidates(prompt: str, index: ToolIndex[PackageTool]) -> Sequence[PackageTool]:
    """Return at most `_MAX_TOOL_COUNT` tools of `index`, preferring the best matches for `prompt`."""
    if len(index.tools) <= _MAX_TOOL_COUNT:
        return index.tools
    matches = index.search_tools(prompt, _MAX_TOOL_COUNT)
    return list(dict.fromkeys([*matches, *index.tools[:_MAX_TOOL_COUNT]]))[:_MAX_TOOL_COUNT]


def _build_function_schema(name: str, tool: PackageTool, redactor: Redactor) -> dict[str, Any]:
    """Return `tool` in the Chat Completions format, without the parameter `tool_model`."""
    tags_suffix = f" Tags: {', '.join(tool.tags)}." if tool.tags else ""
    parameters = redactor.redact_schema(add_missing_array_items(spec_file.build_input_schema(tool.record)))
    if isinstance(parameters.setdefault("properties", {}), dict):
        parameters["properties"].pop(MODEL_INPUT_FIELD, None)
    if isinstance(parameters.get("required"), list):
        parameters["required"] = [field for field in parameters["required"] if field != MODEL_INPUT_FIELD]
    description = redactor.redact_value(tool.description + tags_suffix).strip()[:_MAX_DESCRIPTION_LENGTH]
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
