"""One class for each interface of toolrun, with a method of the same name for each operation that it offers.

Code in a workspace can call the tool `add_one`, and the host function `increment_number`, if it is offered.
"""

import asyncio
import json
import re
import subprocess
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from mcp_calls import open_client

from toolrun import Executor

MAX_NESTED_CALLS = 10**6


class Configuration(NamedTuple):
    """The same settings as arguments of an executor and as options of the command."""

    arguments: dict[str, Any]
    options: list[str]


def increment_number(number: int) -> int:
    """The host function."""
    return number + 1


def parse_last_number(text: str | bytes) -> int:
    """Return the number at the end of `text`."""
    return int(re.findall(r"\d+", str(text[-40:]))[-1])


NESTED_OPTIONS = {
    "tools": ["add_one"],
    "functions": {"increment_number": increment_number},
    "max_nested_calls": MAX_NESTED_CALLS,
}


class Interface:
    """Opens its resources at their first use, and leaves it to `stack` to close them."""

    def __init__(
        self, stack: ExitStack, configuration: Configuration, create_executor: Callable[..., Executor] = Executor
    ) -> None:
        self.stack, self.configuration, self.create_executor = stack, configuration, create_executor

    @cached_property
    def executor(self) -> Executor:
        return self.stack.enter_context(self.create_executor(**self.configuration.arguments))

    @cached_property
    def workspace(self) -> Any:
        return self.stack.enter_context(self.executor.create_workspace(**NESTED_OPTIONS))


class SyncInterface(Interface):
    """The synchronous methods of an `Executor` or a `RayExecutor`."""

    def call_tool(self, name: str, arguments: dict[str, Any]) -> Any:
        return self.executor.run(name, arguments)

    def map_tool(self, count: int) -> int:
        return list(self.executor.map("add_one", ({"number": number} for number in range(count))))[-1]

    def read_stream(self, count: int) -> int:
        return len(list(self.executor.stream("generate_numbers", {"count": count})))

    def run_code(self, source: str) -> int:
        return self.executor.run_code(source).value

    def run_nested_code(self, source: str) -> int:
        return self.executor.run_code(source, **NESTED_OPTIONS).value

    run_host_function_code = run_nested_code

    def run_workspace_code(self, source: str) -> int:
        return self.workspace.run_code(source).value

    def transfer_file(self, byte_count: int) -> int:
        self.workspace.write_file("data", bytes(byte_count))
        return len(self.workspace.read_file("data"))

    def run_command(self, argv: list[str]) -> int:
        return parse_last_number(self.executor.run_command(argv).stdout)


class AsyncInterface(Interface):
    """The asynchronous methods. Concurrent `arun` calls stand for `map`."""

    @cached_property
    def run_coroutine(self) -> Callable[[Coroutine], Any]:
        return self.stack.enter_context(asyncio.Runner()).run

    def call_tool(self, name: str, arguments: dict[str, Any]) -> Any:
        return self.run_coroutine(self.executor.arun(name, arguments))

    def map_tool(self, count: int) -> int:
        async def gather_calls() -> list[int]:
            return await asyncio.gather(*(self.executor.arun("add_one", {"number": number}) for number in range(count)))

        return self.run_coroutine(gather_calls())[-1]

    def read_stream(self, count: int) -> int:
        async def count_items() -> int:
            return len([item async for item in self.executor.astream("generate_numbers", {"count": count})])

        return self.run_coroutine(count_items())

    def run_code(self, source: str) -> int:
        return self.run_coroutine(self.executor.arun_code(source)).value

    def run_nested_code(self, source: str) -> int:
        return self.run_coroutine(self.executor.arun_code(source, **NESTED_OPTIONS)).value

    run_host_function_code = run_nested_code

    def run_workspace_code(self, source: str) -> int:
        return self.run_coroutine(self.workspace.arun_code(source)).value

    def run_command(self, argv: list[str]) -> int:
        return parse_last_number(self.run_coroutine(self.executor.arun_command(argv)).stdout)


class CommandLineInterface(Interface):
    """A new `toolrun` process for each operation."""

    def _run_toolrun(self, subcommand: str, *argv: str, stdin: bytes = b"") -> bytes:
        return subprocess.check_output(["toolrun", subcommand, *self.configuration.options, *argv], input=stdin)

    def call_tool(self, name: str, arguments: dict[str, Any]) -> Any:
        return json.loads(self._run_toolrun("run", name, "-", stdin=json.dumps(arguments).encode()))

    def read_stream(self, count: int) -> int:
        return len(self.call_tool("generate_numbers", {"count": count}))

    def run_code(self, source: str) -> int:
        Path("script.py").write_text(source)
        return int(self._run_toolrun("exec", "script.py"))

    def run_command(self, argv: list[str]) -> int:
        return parse_last_number(self._run_toolrun("sandbox", "--", *argv))


class McpInterface(Interface):
    """The official client of `toolrun serve`. Concurrent calls stand for `map`."""

    def _open_session(self, *options: str) -> Any:
        return self.stack.enter_context(open_client("-m", "toolrun", "serve", *self.configuration.options, *options))

    @cached_property
    def code_session(self) -> Any:
        return self._open_session("--code")

    @cached_property
    def workspace_session(self) -> Any:
        return self._open_session("--workspace", "--shell")

    @staticmethod
    def _request_call(session: Any, name: str, **arguments: object) -> Any:
        portal, client = session
        result = portal.call(client.call_tool, name, arguments)
        if result.is_error:
            raise RuntimeError(result.content[0].text)
        return result

    def call_tool(self, name: str, arguments: dict[str, Any]) -> Any:
        content = self._request_call(self.code_session, name, **arguments).structured_content
        return content.get("result", content)

    def map_tool(self, count: int) -> int:
        async def gather_calls() -> list[Any]:
            return await asyncio.gather(*(client.call_tool("add_one", {"number": number}) for number in range(count)))

        portal, client = self.code_session
        return portal.call(gather_calls)[-1].structured_content["result"]

    def read_stream(self, count: int) -> int:
        return len(self.call_tool("generate_numbers", {"count": count}))

    def run_code(self, source: str) -> int:
        return parse_last_number(self._request_call(self.code_session, "run_python", code=source).content[0].text)

    def run_workspace_code(self, source: str) -> int:
        return parse_last_number(self._request_call(self.workspace_session, "run_python", code=source).content[0].text)

    run_nested_code = run_workspace_code

    def run_command(self, argv: list[str]) -> int:
        result = self._request_call(self.workspace_session, "run_shell", command=" ".join(argv))
        return parse_last_number(result.content[0].text)


class WorkspaceInterface(Interface):
    """A workspace. Its code calls a tool and returns the result, which therefore crosses three boundaries."""

    def __init__(self, stack: ExitStack, configuration: Configuration) -> None:
        super().__init__(stack, configuration)
        self._workspaces_by_tool: dict[str, Any] = {}

    def call_tool(self, name: str, arguments: dict[str, Any]) -> Any:
        if name not in self._workspaces_by_tool:
            self._workspaces_by_tool[name] = self.stack.enter_context(self.executor.create_workspace(tools=[name]))
        return self._workspaces_by_tool[name].run_code(f"{name}(**arguments)", {"arguments": arguments}).value

    def map_tool(self, count: int) -> int:
        return self.run_code(f"import asyncio\n(await asyncio.gather(*map(add_one.call_async, range({count}))))[-1]")

    def read_stream(self, count: int) -> int:
        return len(self.call_tool("generate_numbers", {"count": count}))

    def run_code(self, source: str) -> int:
        return self.workspace.run_code(source).value

    run_nested_code = run_host_function_code = run_code

    def run_command(self, argv: list[str]) -> int:
        return parse_last_number(self.workspace.run_command(argv).stdout)
