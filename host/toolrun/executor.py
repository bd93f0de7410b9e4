"""`Executor`: its configuration and life cycle, inline code, workspaces and the methods for model APIs.

`run` and the other methods that send requests to one tool or command are in the base class, `CallDispatcher`.

The modules that start workers are Linux-only, so they are imported after the platform check, and listing works on any
operating system. Modules that only one method needs are imported on first use for start-up time.
"""

from __future__ import annotations

import builtins
import copy
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, cast, override

from toolrun.errors import InvalidPolicy
from toolrun.execution.arguments import Arguments, build_code_arguments, normalize_arguments
from toolrun.execution.closing import Closable
from toolrun.execution.dispatcher import CallDispatcher
from toolrun.execution.hooks import AfterCallHook, BeforeCallHook, CallObserver
from toolrun.policy import Policy, inherit_denied_paths
from toolrun.resolver.tool_resolver import ToolResolver
from toolrun.results import Result, ToolInfo
from toolrun.supervisor.platform_support import is_platform_supported
from toolrun_runtimes.file_io import StrPath
from toolrun_worker.protocol.messages import CallRequest

if TYPE_CHECKING:
    from toolrun.adapters.server_tools import ServerToolLists
    from toolrun.execution.backend import ExecutionBackend
    from toolrun.execution.interfaces import ToolHandle
    from toolrun.execution.pool_manager import PoolManager
    from toolrun.execution.router import ToolRouter
    from toolrun.nested.functions import NestedFunctions
    from toolrun.supervisor.live_output import CallListener, OutputCallback, ProgressCallback
    from toolrun.workspace.inputs import InitialFiles
    from toolrun.workspace.interfaces import SandboxProvider
    from toolrun.workspace.workspace import Workspace

ToolNames = Iterable[str] | None
HostFunctions = Mapping[str, Callable[..., Any]] | None


class Executor(CallDispatcher, Closable):
    """Runs tools in sandboxed worker processes, without importing them into this process.

    One executor can be shared by many threads and event loops. Use it in a `with` or `async with` statement, or call
    `close`. It also closes when it is garbage-collected and at exit. Relative paths are resolved against the working
    directory at the time that it is created.

    Args:
        tools: One or more `.py` files, directories of tools, packages, archives or archive URLs. The default is
            `./tools.py` and `./tools/`.
        policy: The grants and limits of each tool that has no policy of its own.
        policies: Maps a tool name or alias to a policy that replaces `policy` for it.
        requirements: Requirements to add to those of every tool.
        python: The interpreter that tools run in.
        venv: An existing virtual environment that tools run in.
        home: The directory in which the tools keep their `HOME` directories. Use one for each tenant. The default is in
            the user's data directory, where executors with different credentials in a `Policy` have separate homes.
        root: The project root. Requirements and project modules are not searched for above it.
        max_workers: The maximum number of workers for all tools together. At the maximum, an idle worker without
            visible state is stopped before another starts.
        registry_url: A registry to search after all other sources.
        resolver: A `ToolResolver` to use in place of `tools`, `root` and `registry_url`.
        mcp_servers: A mapping or a file in the `mcpServers` form. Each server's tools are named `SERVER__TOOL`, and
            `policies[SERVER]` is its policy.
        trusted_mcp_servers: The servers whose `uvx` or `npx` command may name an index, a URL or a path.
        before_call: Called with the tool name and the arguments before each call. It rejects the call by returning
            False or raising `CallRefused`.
        after_call: Called with a `CallRecord` after each call. An exception from it is logged.
        approve_call: Called with the tool name and the arguments before a model's call of a tool that declares that
            it needs approval. The call is refused unless it returns True.
        on_output: Called with the tool name, "stdout" or "stderr", and each chunk of text, while a call runs.
        on_progress: Called with the tool name, the progress, the total or None, and the message or None, while a call
            runs. An exception from it or from `on_output` is logged.
        max_result_characters: The length at which `handle` and `functions` truncate a result. None for no limit.

    Attributes:
        resolver: The `ToolResolver` that finds the tools.
        policy: The default policy.
        policies: The policies by tool name.
        approve_call: The function that approves a model's calls, or None.
        max_result_characters: The length at which a result for a model is truncated, or None.

    Raises:
        InvalidPolicy: `policy`, `policies`, `mcp_servers`, `home`, `max_workers`, `max_result_characters` or a
            callback is invalid.
    """

    def __init__(
        self,
        tools: StrPath | Iterable[StrPath] | None = None,
        *,
        policy: Policy | None = None,
        policies: Mapping[str, Policy] | None = None,
        requirements: str | Iterable[str] = (),
        python: StrPath | None = None,
        venv: StrPath | None = None,
        home: StrPath | None = None,
        root: StrPath | None = None,
        max_workers: int = 1024,
        registry_url: str | None = None,
        resolver: ToolResolver | None = None,
        mcp_servers: Mapping[str, Any] | StrPath | None = None,
        trusted_mcp_servers: str | Iterable[str] = (),
        before_call: BeforeCallHook | None = None,
        after_call: AfterCallHook | None = None,
        approve_call: Callable[[str, dict[str, Any]], bool] | None = None,
        on_output: OutputCallback | None = None,
        on_progress: ProgressCallback | None = None,
        max_result_characters: int | None = 100_000,
    ) -> None:
        self.resolver = resolver or ToolResolver(tools, root=root, registry_url=registry_url, approve_call=approve_call)
        if mcp_servers is not None:
            if resolver:
                raise InvalidPolicy("`mcp_servers` cannot be combined with `resolver`. Pass `tools` instead.")
            from toolrun.mcp_servers.source import McpSource

            self.resolver._attach_mcp_source(McpSource(mcp_servers, trusted_mcp_servers))
        self._server_lists: ServerToolLists | None = None
        if self.resolver.mcp_source:
            from toolrun.adapters import server_tools

            self._server_lists = server_tools.ServerToolLists(self.resolver.mcp_source)
        self.approve_call: Callable[[str, dict[str, Any]], bool] | None = approve_call or self.resolver.approve_call
        self.policy: Policy = policy or self.resolver.policy or Policy()
        self.policies: Mapping[str, Policy] = dict(policies or self.resolver.policies or {})
        if not all(isinstance(value, Policy) for value in (self.policy, *self.policies.values())):
            raise InvalidPolicy("`policy`, and each value of `policies`, must be a `Policy`.")
        self.policy = inherit_denied_paths(self.policy, self.resolver.policy)
        resolver_policies = self.resolver.policies or {}
        self.policies = {
            name: inherit_denied_paths(value, resolver_policies.get(name), self.policy)
            for name, value in self.policies.items()
        }
        if type(max_workers) is not int or max_workers < 1:
            raise InvalidPolicy(f"`max_workers` must be a positive integer, not {max_workers!r}.")
        if max_result_characters is not None and (type(max_result_characters) is not int or max_result_characters < 1):
            raise InvalidPolicy(f"`max_result_characters` must be a positive integer, not {max_result_characters!r}.")
        self.max_result_characters = max_result_characters
        super().__init__(CallObserver(before_call, after_call))
        self._sandbox_provider: SandboxProvider | None = None
        if is_platform_supported():
            from toolrun.execution.launcher import ExecutorSettings
            from toolrun.execution.router import ToolRouter
            from toolrun.supervisor.homes import parse_homes_directory
            from toolrun.supervisor.live_output import create_listener

            python = None if python is None else os.fspath(python)
            settings = ExecutorSettings(
                self.policy,
                self.policies,
                (requirements,) if isinstance(requirements, str) else tuple(requirements),
                os.path.abspath(python) if python and os.sep in python else python,
                None if venv is None else os.path.abspath(venv),
                os.getcwd(),
                None if home is None else parse_homes_directory(home),
            )
            backend = self._create_backend(max_workers, create_listener(on_output, on_progress))
            self._router = ToolRouter(self.resolver, settings, backend)
            weakref.finalize(self, setattr, backend.registry, "is_executor_collected", True).atexit = False

    def run_code(
        self,
        source: str,
        inputs: Arguments = None,
        *,
        timeout: float | None = None,
        tools: ToolNames = None,
        functions: HostFunctions = None,
        max_nested_calls: int = 1000,
    ) -> Result:
        """Run Python source code in a new sandboxed process.

        Args:
            source: The code, which runs as `__main__`.
            inputs: Maps global variable names to their initial values.
            timeout: The time limit in seconds, in place of the policy's.
            tools: The names of the tools that the code may call.
            functions: Maps names to functions of the caller that the code may call. They run in this process.
            max_nested_calls: How many calls of `tools` and `functions` one `run_code` may make.

        Returns:
            A `Result` whose value is that of the final expression, or None if the code ends with another statement.

        Raises:
            ToolrunError: The same subclasses as for `run`.
        """
        handle, arguments = self._get_router().inline_code_handle, build_code_arguments(source, inputs)
        if nested_functions := self._create_nested_functions(tools, functions, max_nested_calls):
            return nested_functions.run_code(arguments, timeout).build_result()
        return self._send_request(handle, CallRequest, arguments, timeout).build_result()

    async def arun_code(
        self,
        source: str,
        inputs: Arguments = None,
        *,
        timeout: float | None = None,
        tools: ToolNames = None,
        functions: HostFunctions = None,
        max_nested_calls: int = 1000,
    ) -> Result:
        """The asynchronous version of `run_code`, with the same arguments, return value and errors."""
        handle, arguments = self._get_router().inline_code_handle, build_code_arguments(source, inputs)
        if nested_functions := self._create_nested_functions(tools, functions, max_nested_calls):
            return (await nested_functions.run_code_async(arguments, timeout)).build_result()
        return (await self._send_call_async(handle, arguments, timeout)).build_result()

    def create_workspace(
        self,
        *,
        files: InitialFiles | None = None,
        directory: StrPath | None = None,
        tools: ToolNames = None,
        functions: HostFunctions = None,
        max_nested_calls: int = 1000,
        policy: Policy | None = None,
    ) -> Workspace:
        """Create a sandbox in which variables, imports and files last between calls.

        Args:
            files: Files and directories to copy into the workspace, or a mapping of relative paths to contents.
            directory: An existing directory to work in, which this grants. The default is a private one that is
                deleted when the workspace closes.
            tools: The names of the tools that the code may call.
            functions: Maps names to functions of the caller that the code may call. They run in this process.
            max_nested_calls: How many calls of `tools` and `functions` one `run_code` may make.
            policy: The grants and limits of the code. The default is the policy of `run_code`.

        Returns:
            A `Workspace`, which the caller should close.

        Raises:
            InvalidArguments: One of `files` cannot be read.
            InvalidPolicy: `directory` or `policy` is invalid.
            LimitExceeded: `files` exceed the disk limit.
        """
        from toolrun.workspace.workspace import Workspace

        nested_functions = self._create_nested_functions(tools, functions, max_nested_calls)
        return Workspace(self, files=files, directory=directory, policy=policy, nested_functions=nested_functions)

    def add(self, name: str, parameters: Arguments = None, *, alias: str | None = None) -> None:
        """Install a tool and start a worker for it, without calling it.

        Args:
            name: The name of the tool.
            parameters: The parameters of a package. If they differ from the previous ones, the tool restarts.
            alias: A name for a separate instance of the tool, with its own workers.

        Raises:
            InvalidArguments: `parameters` was passed for a tool that is not a package.
            ToolrunError: The tool could not be found or started, as for `run`.
        """
        parameters = copy.deepcopy(normalize_arguments(name, parameters)) or None
        handle = self._get_router().add_tool(alias or name, name, parameters)
        handle.pool.prestart_worker(handle.binding.tool_name)

    def prepare_tools(self, names: ToolNames = None) -> None:
        """Build the environments of tools, with all of their bytecode, without loading or calling any tool.

        Args:
            names: The tools to prepare. If None, every listed tool and `run_code`.

        Raises:
            SetupError: A tool cannot be read, or a requirement cannot be installed, even one that a call would skip.
            ToolNotFound: No tool has one of the names.
        """
        from toolrun.execution.preparation import prepare_tools

        prepare_tools(self._get_router(), self.resolver, names, self._build_environment)

    def remove(self, name: str) -> None:
        """Stop the workers of a tool, and so of the tools that share its state. A later call starts it again.

        Args:
            name: The name or alias of the tool. Its calls in progress raise `WorkerCrashed`.

        Raises:
            ToolNotFound: No tool has that name.
        """
        self._get_tool_handle(name).pool.stop_workers()

    def list(self) -> builtins.list[ToolInfo]:
        """List the available tools, without installing or running any of them.

        Returns:
            A `ToolInfo` for each tool.
        """
        return [ToolInfo(tool.name, tool.description, tool.source) for tool in self.resolver.list_definitions()]

    def schemas(self, format: str, names: ToolNames = None) -> builtins.list[dict[str, Any]]:
        """Build the tool declarations for a request to a model API. This starts each tool, to get its schema.

        Args:
            format: "openai", "openai-responses", "anthropic", "gemini" or "gemini-interactions".
            names: The tools to expose. If None, those that are exposed by default.

        Returns:
            The value for the request's `tools` field.

        Raises:
            ToolrunError: `format` is unknown, or a tool in `names` could not be found or started.
        """
        from toolrun.adapters import model_apis

        return model_apis.build_schemas(self, format, names)

    def handle(self, calls: Any, format: str | None = None, names: ToolNames = None) -> builtins.list[dict[str, Any]]:
        """Run the pending tool calls of a model in parallel.

        Args:
            calls: The model's response, or the tool calls in it.
            format: One of the formats of `schemas`. If None, it is detected from `calls`.
            names: The tools that the model may call. Pass the same value as to `schemas`.

        Returns:
            The messages to append to the conversation. The error of a failed call is reported in its message.

        Raises:
            InvalidArguments: `calls` is in an unsupported format.
        """
        from toolrun.adapters import model_apis

        return model_apis.handle_calls(self, calls, format, names)

    async def ahandle(
        self, calls: Any, format: str | None = None, names: ToolNames = None
    ) -> builtins.list[dict[str, Any]]:
        """The asynchronous version of `handle`, with the same arguments, return value and errors."""
        from toolrun.adapters import model_apis

        return await model_apis.ahandle_calls(self, calls, format, names)

    def functions(self, names: ToolNames = None) -> builtins.list[Callable[..., Any]]:
        """Wrap tools as Python functions for an agent framework. This starts each tool, to get its schema.

        Args:
            names: The tools to expose. If None, those that are exposed by default.

        Returns:
            One function for each tool, with the tool's signature and description.

        Raises:
            ToolrunError: A tool in `names` could not be found or started.
        """
        from toolrun.adapters.framework_functions import build_framework_functions

        return build_framework_functions(self, names)

    @override
    def close(self) -> None:
        """Stop all workers and installations, and wait for their processes to exit. Idempotent.

        An idle worker joins its threads, runs its `atexit` handlers and closes its files, within the tool's timeout.
        Calls in progress and later calls raise a `ToolrunError`.
        """
        if self._router:
            self._router.backend.close()
            self._router.handles.clear()

    def _create_backend(self, max_workers: int, listener: CallListener | None) -> ExecutionBackend[Any]:
        from toolrun.execution.pool_manager import PoolManager

        return PoolManager(max_workers, listener)

    def _create_sandbox_provider(self, router: ToolRouter) -> SandboxProvider:
        from toolrun.workspace.provider import LocalSandboxProvider

        return LocalSandboxProvider(
            cast("PoolManager", router.backend), router.settings, router.backend.config_directory
        )

    def _create_nested_functions(
        self, tools: ToolNames, functions: HostFunctions, max_nested_calls: int
    ) -> NestedFunctions | None:
        if not (tools or functions):
            return None
        from toolrun.nested.functions import NestedFunctions

        return NestedFunctions(self, tools, functions, max_nested_calls)

    def _get_sandbox_provider(self) -> SandboxProvider:
        router = self._get_router()
        with router.backend.registry.routing_lock:
            self._sandbox_provider = self._sandbox_provider or self._create_sandbox_provider(router)
        return self._sandbox_provider

    def _build_environment(self, handle: ToolHandle) -> None:
        from toolrun.execution.preparation import build_local_environment

        build_local_environment(self._get_router(), handle.binding)
