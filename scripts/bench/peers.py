"""Runs the tools of `workloads.py` with Bubblewrap, nono and Monty.

A peer's package is imported in the function that uses it, because each venv has only some of the peers.
"""

import asyncio
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import cache, partial
from typing import Any

import msgspec
from timing import Action, Case
from workloads import TOOLS_SOURCE

# Bubblewrap only launches commands, so it runs one of these loops, which have no timeout and no validation.
JSON_LOOP_SOURCE = f"""{TOOLS_SOURCE}
import json, sys
read_line, output, tools = sys.stdin.buffer.readline, sys.stdout.buffer, globals()
while line := read_line():
    name, arguments = json.loads(line.decode())
    output.write(json.dumps(tools[name](**arguments)).encode() + b"\\n")
    output.flush()
"""
MSGSPEC_DIRECTORY = msgspec.__path__[0]
MSGPACK_LOOP_SOURCE = f"""{TOOLS_SOURCE}
import sys
sys.path.append({os.path.dirname(MSGSPEC_DIRECTORY)!r})
from msgspec.msgpack import decode, encode
read, output, tools = sys.stdin.buffer.read, sys.stdout.buffer, globals()
while header := read(4):
    name, arguments = decode(read(int.from_bytes(header)))
    reply = encode(tools[name](**arguments))
    output.write(len(reply).to_bytes(4))
    output.write(reply)
    output.flush()
"""
PYTHON_ARGV = [os.path.realpath(sys.executable), "-I", "-S", "-c"]
READABLE_PATHS = [
    path for path in ("/usr", "/lib", "/lib64", "/bin", os.path.realpath(sys.base_prefix)) if os.path.exists(path)
]


def build_bubblewrap_argv(*extra_argv: str) -> list[str]:
    """Return a `bwrap` command that unshares all namespaces and mounts `READABLE_PATHS` read-only."""
    bind_options = [argument for path in READABLE_PATHS for argument in ("--ro-bind", path, path)]
    return ["bwrap", "--unshare-all", "--new-session", "--proc", "/proc", "--dev", "/dev", *bind_options, *extra_argv]


def start_bubblewrap(*extra_argv: str) -> subprocess.Popen[bytes]:
    """Start a command in Bubblewrap, with pipes that are as large as toolrun's."""
    pipe = subprocess.PIPE
    return subprocess.Popen(build_bubblewrap_argv(*extra_argv), stdin=pipe, stdout=pipe, pipesize=2**20)


@contextmanager
def prepare_json_loop(case: Case) -> Iterator[Action]:
    """Start the JSON loop in Bubblewrap, and yield an action that calls the tool of `case`."""
    request = [case.operation, case.arguments]
    with start_bubblewrap(*PYTHON_ARGV, JSON_LOOP_SOURCE) as worker:

        def call_tool() -> object:
            worker.stdin.write(json.dumps(request).encode() + b"\n")
            worker.stdin.flush()
            return json.loads(worker.stdout.readline().decode())

        yield call_tool


@contextmanager
def prepare_msgpack_loop(case: Case) -> Iterator[Action]:
    """Start the msgpack loop in Bubblewrap, and yield an action that calls the tool of `case`."""
    request, encode, decode = [case.operation, case.arguments], msgspec.msgpack.encode, msgspec.msgpack.decode
    bind_options = ["--ro-bind", MSGSPEC_DIRECTORY, MSGSPEC_DIRECTORY]
    with start_bubblewrap(*bind_options, *PYTHON_ARGV, MSGPACK_LOOP_SOURCE) as worker:
        requests, read = worker.stdin, worker.stdout.read

        def call_tool() -> object:
            requests.write(len(payload := encode(request)).to_bytes(4))
            requests.write(payload)
            requests.flush()
            return decode(read(int.from_bytes(read(4))))

        yield call_tool


def run_unsandboxed(argv: list[str]) -> bytes:
    """Run `argv`, and return its stdout."""
    return subprocess.run(argv, capture_output=True, check=True).stdout


def run_in_bubblewrap(argv: list[str], directory: str) -> bytes:
    """Run `argv` in Bubblewrap, with write access to `directory`, and return its stdout."""
    return run_unsandboxed(build_bubblewrap_argv("--bind", directory, directory, *argv))


@cache
def _build_nono_launcher(directory: str) -> Callable[[list[str]], Any]:
    from nono_py import AccessMode, CapabilitySet, sandboxed_exec

    capabilities = CapabilitySet()
    for path in READABLE_PATHS:
        capabilities.allow_path(path, AccessMode.READ)
    capabilities.allow_path(directory, AccessMode.READ_WRITE)
    capabilities.block_network()
    return partial(sandboxed_exec, capabilities, cwd=directory)


def run_in_nono(argv: list[str], directory: str) -> bytes:
    """Run `argv` in nono, with write access to `directory`, and return its stdout."""
    result = _build_nono_launcher(directory)(argv)
    if result.exit_code:
        raise subprocess.CalledProcessError(result.exit_code, argv, stderr=result.stderr)
    return result.stdout


def format_call(case: Case) -> str:
    """Return the expression that calls the tool of `case` with variables that are named after its arguments."""
    return f"{case.operation}({', '.join(case.arguments)})"


@contextmanager
def open_monty_session() -> Iterator[Any]:
    """Yield a Monty session that has defined the tools."""
    from pydantic_monty import Monty

    with Monty() as pool, pool.checkout() as session:
        session.feed_run(TOOLS_SOURCE)
        yield session


@contextmanager
def prepare_monty_call(case: Case) -> Iterator[Action]:
    """Yield an action that calls the tool of `case` in one Monty session."""
    with open_monty_session() as session:
        yield partial(session.feed_run, format_call(case), inputs=case.arguments)


@contextmanager
def prepare_monty_chunks(case: Case, chunk_size: int) -> Iterator[Action]:
    """Yield an action that calls the tool of `case` for each of its items, with `chunk_size` per request."""
    names = ", ".join(case.arguments[0])
    # Monty transfers tuples faster than dicts, and scalars faster than tuples.
    items = [tuple(item.values()) if len(item) > 1 else item[names] for item in case.arguments]
    chunks = [items[start : start + chunk_size] for start in range(0, len(items), chunk_size)]
    code = f"[{case.operation}({names}) for {names} in items]"
    with open_monty_session() as session:
        yield lambda: [value for chunk in chunks for value in session.feed_run(code, inputs={"items": chunk})]


@contextmanager
def prepare_monty_new_process(case: Case, **pool_options: int) -> Iterator[Action]:
    """Yield an action that calls the tool of `case` in a new Monty process."""
    from pydantic_monty import Monty

    code = f"{TOOLS_SOURCE}\n{format_call(case)}"
    with Monty(max_checkouts_per_worker=1, **pool_options) as pool:

        def call_tool() -> object:
            with pool.checkout() as session:
                return session.feed_run(code, inputs=case.arguments)

        yield call_tool


@contextmanager
def prepare_monty_async(case: Case) -> Iterator[Action]:
    """Yield an action that makes `case.item_count` sequential calls with Monty's async API."""
    from pydantic_monty import AsyncMonty

    async def open_session() -> Any:
        pool = await stack.enter_async_context(AsyncMonty())
        session = await stack.enter_async_context(pool.checkout())
        await session.feed_run(TOOLS_SOURCE)
        return session

    async def make_calls() -> object:
        for _ in range(case.item_count):
            result = await session.feed_run(code, inputs=case.arguments)
        return result

    stack, code = AsyncExitStack(), format_call(case)
    with asyncio.Runner() as runner:
        session = runner.run(open_session())
        yield lambda: runner.run(make_calls())
        runner.run(stack.aclose())
