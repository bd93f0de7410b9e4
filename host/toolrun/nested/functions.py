"""`NestedFunctions`: the tools and host functions that code may call, and the entry point for running such code.

A nested call of a tool is a model's call: it passes the hooks and the approval check, and its outcome is redacted.
"""

from __future__ import annotations

import keyword
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from toolrun.adapters import model_calls
from toolrun.errors import InvalidArguments, LimitExceeded, ToolError, ToolrunError
from toolrun.nested.host_function import HostFunction, bind_arguments
from toolrun.nested.run import NestedRun
from toolrun.permissions.redaction import Redactor
from toolrun_worker.protocol.load_specs import CODE_TOOL_NAME
from toolrun_worker.protocol.messages import CallRequest
from toolrun_worker.protocol.nested_calls import CALL_LIMIT_ERROR_TYPE, MAX_NAME_LENGTH

if TYPE_CHECKING:
    from toolrun.execution.interfaces import ToolHandle
    from toolrun.executor import Executor
    from toolrun.supervisor.protocol import PendingCall

_MAX_DEPTH = 8

# The number of runs whose nested calls enclose the current code of the host.
_nesting_depth = ContextVar("nesting_depth", default=0)


class NestedFunctions:
    """What the code of one `run_code` or one workspace may call. The arguments are those of `Executor.run_code`.

    Attributes:
        tool_names: Maps the Python name of each tool to its name in the executor.
        host_functions: The caller's functions by name.
        names: The keys of both.
    """

    def __init__(
        self,
        executor: Executor,
        tools: str | Iterable[str] | None,
        functions: Mapping[str, Callable[..., Any]] | None,
        max_nested_calls: int,
    ) -> None:
        if type(max_nested_calls) is not int or not 0 <= max_nested_calls < 2**63:
            raise InvalidArguments(f"`max_nested_calls` must be a non-negative integer, not {max_nested_calls!r}.")
        if not isinstance(functions, Mapping | None):
            raise InvalidArguments('`functions` must map names to functions, as in `functions={"query": query}`.')
        self.host_functions = dict(functions or {})
        for name, function in self.host_functions.items():
            if not isinstance(name, str) or build_python_name(name) != name:
                raise InvalidArguments(f"The key {name!r:.200} of `functions` is not a valid name in Python code.")
            if not callable(function):
                raise InvalidArguments(f"`functions[{name!r}]` must be callable, not {type(function).__name__}.")
        self.tool_names: dict[str, str] = {}
        for tool_name in _list_tool_names(tools):
            name = build_python_name(tool_name)
            if name in self.host_functions or self.tool_names.setdefault(name, tool_name) != tool_name:
                raise InvalidArguments(f"The tool `{tool_name}` and another tool or function are both named `{name}`.")
        self.names = frozenset(self.tool_names.keys() | self.host_functions.keys())
        self.max_call_count = max_nested_calls
        # By Python name, for the tools that were called with positional arguments: a handle and its parameters.
        self._parameter_names: dict[str, tuple[ToolHandle, list[str]]] = {}
        self._executor = executor
        self._loaded_functions: dict[str, HostFunction] = {}
        self._runs: set[NestedRun] = set()

    def resolve_tools(self) -> None:
        """Raise `ToolNotFound` if a tool does not exist. This can read files or query a registry."""
        for tool_name in self.tool_names.values():
            self._executor._get_tool_handle(tool_name)

    def run_code(self, code_arguments: dict[str, Any], timeout: float | None) -> PendingCall:
        """Run code in a new process."""
        self.resolve_tools()
        return self.send_call(self._get_code_handle(), code_arguments, timeout)

    async def run_code_async(self, code_arguments: dict[str, Any], timeout: float | None) -> PendingCall:
        """The asynchronous version of `run_code`."""
        for tool_name in self.tool_names.values():
            if not self._executor._get_cached_handle(tool_name):
                await self._executor._get_tool_handle_in_thread(tool_name)
        return await self.send_call_async(self._get_code_handle(), code_arguments, timeout)

    def send_call(self, handle: ToolHandle, code_arguments: dict[str, Any], timeout: float | None) -> PendingCall:
        """Run code through `handle`, and serve its nested calls."""
        with self._start_run(handle, code_arguments, is_blocking=True) as (run, arguments):
            return self._executor._send_request(handle.bind_nested_handler(run), CallRequest, arguments, timeout)

    async def send_call_async(
        self, handle: ToolHandle, code_arguments: dict[str, Any], timeout: float | None
    ) -> PendingCall:
        """The asynchronous version of `send_call`."""
        with self._start_run(handle, code_arguments, is_blocking=False) as (run, arguments):
            try:
                return await self._executor._send_call_async(handle.bind_nested_handler(run), arguments, timeout)
            finally:
                await run.end_tasks()

    def get_host_function(self, name: str) -> HostFunction:
        """Return the host function `name`. Its annotations are analyzed on first use."""
        if (function := self._loaded_functions.get(name)) is None:
            function = self._loaded_functions[name] = HostFunction(self.host_functions[name])
        return function

    def call_function(self, name: str, arguments: list[Any], keywords: dict[str, Any]) -> object:
        """Call a tool or a host function in the current thread. An `async def` function returns its coroutine."""
        if name not in self.tool_names:
            function = self._loaded_functions.get(name) or self.get_host_function(name)
            return function.call_function(arguments, keywords)
        names = (self.get_parameter_names(name) or self.load_parameter_names(name)) if arguments else []
        bound_arguments = bind_arguments(names, arguments, keywords)
        return model_calls.call_tool_for_code(self._executor, self.tool_names[name], bound_arguments)

    async def call_tool_async(self, name: str, bound_arguments: dict[str, Any]) -> object:
        """Call a tool with its arguments by name."""
        return await model_calls.call_tool_for_code_async(self._executor, self.tool_names[name], bound_arguments)

    def get_parameter_names(self, name: str) -> list[str] | None:
        """Return the last result of `load_parameter_names`, or None if the tool may have been reloaded since."""
        handle, names = self._parameter_names.get(name, (None, None))
        return names if handle is self._executor._get_cached_handle(self.tool_names[name]) else None

    def load_parameter_names(self, name: str) -> list[str]:
        """Return the parameters of a tool in order. The first use starts the tool."""
        handle = self._executor._get_tool_handle(self.tool_names[name])
        properties = self._executor.describe(self.tool_names[name]).input_schema.get("properties")
        names = list(map(str, properties)) if isinstance(properties, dict) else []
        self._parameter_names[name] = handle, names
        return names

    def redact_text(self, text: str) -> str:
        """Redact the credentials of all of the executor's policies."""
        return Redactor(model_calls.find_executor_credentials(self._executor)).redact_text(text)

    def suspend_loop_leases(self) -> None:
        """Let nested calls run ahead of the tasks of the current thread's event loop, which is about to be blocked."""
        for pool in self._executor._get_router().backend.registry.pools.copy().values():
            if pool.is_busy:
                pool.suspend_loop_leases()

    @contextmanager
    def _start_run(
        self, handle: ToolHandle, code_arguments: dict[str, Any], is_blocking: bool
    ) -> Iterator[tuple[NestedRun, dict[str, Any]]]:
        self._require_no_deadlock()
        if (depth := _nesting_depth.get()) >= _MAX_DEPTH:
            message = f"Code and host functions have called each other {depth} levels deep, which is the maximum."
            raise ToolrunError(message, tool=CODE_TOOL_NAME)
        run = NestedRun(self, int(handle.binding.policy.memory), is_blocking)
        arguments = code_arguments | {"functions": sorted(self.names), "max_nested_calls": self.max_call_count}
        token = _nesting_depth.set(depth + 1)
        try:
            self._runs.add(run)
            yield run, arguments
        except ToolError as error:
            if error.type != CALL_LIMIT_ERROR_TYPE:
                raise
            raise LimitExceeded(
                f"`{error.tool}` tried to make more than {self.max_call_count:,} calls of tools and functions. "
                "Raise the limit with `max_nested_calls=`.",
                limit="max_nested_calls",
                tool=error.tool,
                stdout=error.stdout,
                stderr=error.stderr,
                denied=error.denied,
                state_lost=error.state_lost,
            ) from None
        finally:
            self._runs.discard(run)
            _nesting_depth.reset(token)

    def _require_no_deadlock(self) -> None:
        """Raise if a host function is about to wait for code that is itself waiting for a nested call."""
        if _nesting_depth.get() and any(run.has_running_calls for run in self._runs.copy()):
            raise ToolrunError(
                "A host function cannot use a workspace whose code is waiting for a nested call, because that could "
                "deadlock. Pass the data as an argument or a return value, or use another workspace."
            )

    def _get_code_handle(self) -> ToolHandle:
        """Each depth has its own workers, so a host function never waits for one that waits for a host function."""
        return self._executor._get_router().get_inline_code_handle(_nesting_depth.get() + 1)


def _list_tool_names(tools: str | Iterable[str] | None) -> list[str]:
    names: list[Any] = list(tools) if isinstance(tools, Iterable) and not isinstance(tools, str) else [tools]
    if tools is not None and not all(isinstance(name, str) for name in names):
        raise InvalidArguments("`tools` must be a list of tool names. Pass your own functions in `functions`.")
    return [] if tools is None else names


def build_python_name(name: str) -> str:
    """Return the identifier for `name`, such as `text_stats` for `text-stats`."""
    name = unicodedata.normalize("NFKC", name)[: MAX_NAME_LENGTH - 1]
    if not name.isidentifier():
        name = re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)
    return f"{name}_" if keyword.iskeyword(name) else name
