"""`CallDispatcher`: the start of the call path, which finds the handle for a name and sends a request between hooks.

Modules that only one method needs, including `asyncio`, are imported on first use for start-up time.
"""

from __future__ import annotations

import copy
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

import msgspec

from toolrun.errors import InvalidPolicy, WorkerCrashed
from toolrun.execution.arguments import Arguments, normalize_arguments
from toolrun.execution.hooks import CallHookContext, CallObserver, is_tracing_enabled
from toolrun.results import CommandResult, Result, ToolSpec, ToolStats
from toolrun.supervisor.platform_support import build_unsupported_platform_error
from toolrun_runtimes.file_io import StrPath
from toolrun_worker.protocol.messages import CallRequest, CommandRequest, DescribeRequest, Request, StringCallRequest

if TYPE_CHECKING:
    from toolrun.execution.arrival_order import ArrivalsByLoop
    from toolrun.execution.batching import MapIterator
    from toolrun.execution.interfaces import ToolHandle
    from toolrun.execution.router import ToolRouter
    from toolrun.resolver.tool_resolver import ToolResolver
    from toolrun.supervisor.protocol import PendingCall
    from toolrun_worker.protocol.declarations import ToolDeclaration


class CallDispatcher:
    """The base class of `Executor`, with the methods that send requests to one tool or command."""

    resolver: ToolResolver

    def __init__(self, observer: CallObserver) -> None:
        self._observer = observer
        # None on a platform that cannot run tools.
        self._router: ToolRouter | None = None
        self._arrivals_by_loop: ArrivalsByLoop = {}
        self._spec_cache: dict[tuple[str, str], ToolSpec] = {}
        # By tool name, with the key of the tool group whose worker sent the declaration.
        self._declarations: dict[str, tuple[str, ToolDeclaration]] = {}

    def run(self, name: str, args: Arguments = None, *, timeout: float | None = None) -> Any:
        """Call a tool and return its value. The first call installs and starts the tool.

        Each denied access is logged as a warning.

        Args:
            name: The name or alias of the tool.
            args: Maps parameter names to values.
            timeout: The time limit in seconds, in place of the policy's.

        Returns:
            The tool's return value, converted to built-in types.

        Raises:
            ToolNotFound: No tool has that name.
            InvalidArguments: `args` does not match the tool's parameters.
            InvalidPolicy: The policy cannot be applied, or `timeout` is invalid.
            CallRefused: The `before_call` hook rejected the call.
            ToolError: The tool raised an exception.
            LimitExceeded: The call exceeded a limit of the policy.
            WorkerCrashed: The worker exited during the call, or a stateful worker has exited since the last call.
            SetupError: The tool could not be installed or imported.
            SandboxUnavailable: This machine cannot run the sandbox.
        """
        handle = self._get_cached_handle(name) or self._get_tool_handle(name)
        arguments = args if type(args) is dict else normalize_arguments(name, args)
        call = self._send_request(handle, CallRequest, arguments, timeout)
        return call.unwrap_value() if call.denials else call.value

    def call(self, name: str, args: Arguments = None, *, timeout: float | None = None) -> Result:
        """Call a tool, and return its value together with its output, denials and duration.

        Args:
            name: The name or alias of the tool.
            args: Maps parameter names to values.
            timeout: The time limit in seconds, in place of the policy's.

        Returns:
            A `Result`.

        Raises:
            ToolrunError: The same subclasses as for `run`.
        """
        handle = self._get_cached_handle(name) or self._get_tool_handle(name)
        return self._send_request(handle, CallRequest, normalize_arguments(name, args), timeout).build_result()

    def call_with_words(self, name: str, words: Mapping[str, str]) -> Result:
        """Call a tool with string arguments, as the command line does.

        Args:
            name: The name or alias of the tool.
            words: Maps parameter names to strings. Each string is parsed according to its parameter's type.

        Returns:
            A `Result`.

        Raises:
            ToolrunError: The same subclasses as for `run`.
        """
        return self._send_request(self._get_tool_handle(name), StringCallRequest, dict(words), None).build_result()

    async def arun(self, name: str, args: Arguments = None, *, timeout: float | None = None) -> Any:
        """The asynchronous version of `run`, with the same arguments, return value and errors.

        Cancelling the task cancels an `async def` tool, and kills the worker of any other tool.
        """
        if self._arrivals_by_loop or not (handle := self._get_cached_handle(name)):
            handle = await self._get_tool_handle_in_order(name)
        arguments = args if type(args) is dict else normalize_arguments(name, args)
        call = await self._send_call_async(handle, arguments, timeout)
        return call.unwrap_value() if call.denials else call.value

    async def acall(self, name: str, args: Arguments = None, *, timeout: float | None = None) -> Result:
        """The asynchronous version of `call`, with the same arguments, return value and errors."""
        handle = await self._get_tool_handle_in_order(name)
        return (await self._send_call_async(handle, normalize_arguments(name, args), timeout)).build_result()

    def map(
        self, name: str, items: Iterable[Arguments], *, timeout: float | None = None, return_exceptions: bool = False
    ) -> MapIterator:
        """Call a tool for each item, in parallel batches.

        Args:
            name: The name or alias of the tool.
            items: The arguments of each call. They are read lazily, so the iterable may be infinite.
            timeout: The time limit in seconds for each item, in place of the policy's.
            return_exceptions: Whether to yield the error of a failed item instead of raising it.

        Returns:
            An iterator over the values, in input order. Closing or dropping it cancels the remaining items.

        Raises:
            ToolrunError: The same subclasses as for `run`. The iterator raises an item's error, with `index` set,
                and can continue afterwards.
        """
        from toolrun.execution.batching import BatchMapper, MapIterator

        mapper = BatchMapper(self._get_tool_handle(name), self._observer, timeout, return_exceptions)
        return MapIterator.from_batches(mapper.iterate_batches(iter(items)), owner=self)

    def stream(self, name: str, args: Arguments = None, *, timeout: float | None = None) -> Generator[Any]:
        """Call a generator tool, which advances only when the next item is requested.

        Args:
            name: The name or alias of the tool.
            args: Maps parameter names to values.
            timeout: The time limit in seconds for each item, in place of the policy's.

        Yields:
            Each item of the generator. A tool that is not a generator yields its return value.

        Raises:
            ToolrunError: The same subclasses as for `run`, during iteration.
        """
        handle, arguments = self._get_tool_handle(name), normalize_arguments(name, args)
        with CallHookContext(self._observer, handle.binding, arguments, is_stream=True) as denials:
            yield from handle.open_stream(arguments, timeout, denials)

    async def astream(self, name: str, args: Arguments = None, *, timeout: float | None = None) -> AsyncGenerator[Any]:
        """The asynchronous version of `stream`, with the same arguments, items and errors."""
        handle = await self._get_tool_handle_in_order(name)
        arguments = normalize_arguments(name, args)
        with CallHookContext(self._observer, handle.binding, arguments, is_stream=True) as denials:
            async with aclosing(handle.open_stream_async(arguments, timeout, denials)) as items:
                async for item in items:
                    yield item

    def run_command(
        self,
        argv: Sequence[StrPath],
        *,
        stdin: str | bytes | None = None,
        text: bool = False,
        timeout: float | None = None,
    ) -> CommandResult[Any]:
        """Run a program in the sandbox, in the executor's working directory.

        Args:
            argv: The name or path of the program, and its arguments. No shell interprets them.
            stdin: The standard input. A string is encoded as UTF-8. The default is /dev/null.
            text: Whether to decode the output as UTF-8.
            timeout: The time limit in seconds, in place of the policy's.

        Returns:
            A `CommandResult`, also for a non-zero exit code or a signal.

        Raises:
            SetupError: The program cannot be found, installed or executed.
            ToolrunError: The other subclasses as for `run`.
        """
        from toolrun.execution import commands

        arguments = commands.build_command_arguments(argv, stdin)
        handle = self._get_router().get_command_handle(arguments["argv"])
        return commands.build_command_result(self._send_request(handle, CallRequest, arguments, timeout), text)

    async def arun_command(
        self,
        argv: Sequence[StrPath],
        *,
        stdin: str | bytes | None = None,
        text: bool = False,
        timeout: float | None = None,
    ) -> CommandResult[Any]:
        """The asynchronous version of `run_command`. Cancelling the task kills the command."""
        from toolrun.execution import commands

        arguments = commands.build_command_arguments(argv, stdin)
        handle = self._get_router().get_command_handle(arguments["argv"])
        return commands.build_command_result(await self._send_call_async(handle, arguments, timeout), text)

    def command(self, name: str, command: str, data: Any = None) -> Any:
        """Call the `execute_command` method of a package.

        Args:
            name: The name or alias of the package.
            command: The name of the command.
            data: The value to pass with the command.

        Returns:
            The return value of `execute_command`.

        Raises:
            InvalidPolicy: The tool is stateful, and its policy allows more than one worker.
            ToolrunError: The same subclasses as for `run`.
        """
        handle = self._get_tool_handle(name)
        if handle.pool.state_names and handle.pool.max_workers > 1:
            message = f"A command would reach only one of the workers of `{name}`. Use `Policy(workers=1)`."
            raise InvalidPolicy(message, tool=name)
        return self._send_request(handle, CommandRequest, {"command": command, "data": data}, None).unwrap_value()

    def describe(self, name: str) -> ToolSpec:
        """Get the exact description and input schema of a tool. A worker computes them, and the result is cached.

        Args:
            name: The name or alias of the tool.

        Returns:
            A `ToolSpec`.

        Raises:
            ToolrunError: The tool could not be found or started, as for `run`.
        """
        from toolrun.discovery.docstrings import apply_docstring_descriptions

        handle = self._get_tool_handle(name)
        key = (name, handle.binding.tool_group.key)
        if (spec := self._spec_cache.get(key)) is None:
            raw_spec = handle.send_request(DescribeRequest, None).value
            try:
                spec_fields = {**apply_docstring_descriptions(raw_spec), "name": name}
                spec = self._spec_cache[key] = msgspec.convert(spec_fields, ToolSpec)
            except ValueError, TypeError, KeyError:
                raise WorkerCrashed(f"The worker of `{name}` sent a malformed description.", tool=name) from None
        return copy.deepcopy(spec)

    def stats(self) -> dict[str, ToolStats]:
        """Get the call counts and current resource usage of the tools.

        Returns:
            A `ToolStats` for each name or alias that has been used.
        """
        handles = self._router.handles.copy().values() if self._router else ()
        return self._observer.get_stats(handles)

    def _discard_descriptions(self, name_prefix: str) -> None:
        self._spec_cache = {
            key: spec for key, spec in self._spec_cache.copy().items() if not key[0].startswith(name_prefix)
        }
        for name in [name for name in self._declarations.copy() if name.startswith(name_prefix)]:
            self._declarations.pop(name, None)

    def _send_request(
        self, handle: ToolHandle, request_type: type[Request], arguments: dict[str, Any], timeout: float | None
    ) -> PendingCall:
        observer = self._observer
        if not observer.has_hooks and not is_tracing_enabled():
            # Only the counts are needed, and a `CallHookContext` would add 10% to the time of a short call.
            observer.call_counts[handle.binding.name] += 1
            try:
                return handle.send_request(request_type, arguments, timeout)
            except BaseException:
                observer.failure_counts[handle.binding.name] += 1
                raise
        with (hook_context := CallHookContext(observer, handle.binding, arguments)):
            hook_context.record_result(call := handle.send_request(request_type, arguments, timeout))
        return call

    async def _send_call_async(
        self, handle: ToolHandle, arguments: dict[str, Any], timeout: float | None
    ) -> PendingCall:
        observer = self._observer
        if not observer.has_hooks and not is_tracing_enabled():
            observer.call_counts[handle.binding.name] += 1
            try:
                return await handle.send_request_async(CallRequest, arguments, timeout)
            except BaseException:
                observer.failure_counts[handle.binding.name] += 1
                raise
        with (hook_context := CallHookContext(observer, handle.binding, arguments)):
            hook_context.record_result(call := await handle.send_request_async(CallRequest, arguments, timeout))
        return call

    def _get_router(self) -> ToolRouter:
        if self._router is None:
            raise build_unsupported_platform_error()
        return self._router

    def _get_cached_handle(self, name: str) -> ToolHandle | None:
        router = self._router
        if router and router.generation == self.resolver.generation and (handle := router.handles.get(name)):
            # For a local pool, the first test implies the second and is faster.
            return handle if handle.pool.workers or handle.pool.is_running or router.is_handle_current(handle) else None
        return None

    def _get_tool_handle(self, name: str) -> ToolHandle:
        return self._get_cached_handle(name) or self._get_router().resolve_handle(name)

    async def _get_tool_handle_in_order(self, name: str) -> ToolHandle:
        """Return the handle once the earlier calls for the same worker have entered its queue."""
        if (handle := self._get_cached_handle(name)) and not self._arrivals_by_loop:
            return handle
        from toolrun.execution.arrival_order import Arrival

        with Arrival(self._arrivals_by_loop, name) as arrival:
            handle = handle or await self._get_tool_handle_in_thread(name)
            await arrival.wait_for_turn(handle.binding)
        return handle

    async def _get_tool_handle_in_thread(self, name: str) -> ToolHandle:
        """Resolving a name can read files or query a registry, which must not block the event loop."""
        import asyncio

        return await asyncio.to_thread(self._get_tool_handle, name)
