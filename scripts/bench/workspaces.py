"""Times code and tools that import large libraries, and workspaces, beside forks, Eryx, Monty and ipykernel."""

import ast
import itertools
import marshal
import multiprocessing
import re
import shutil
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from rows import ENVIRONMENTS_DIRECTORY, run_suite, scale_count
from timing import Action, Case, Measured, Peer, Schedule, create_factory, run_comparison

from toolrun import Executor, Policy

# Runs source code in an open session, and returns the value of its last line.
CodeRunner = Callable[[str], object]
SessionOpener = Callable[[], AbstractContextManager[CodeRunner]]
# Takes the host functions that the code can call.
Engine = Callable[[dict[str, Callable]], AbstractContextManager[SessionOpener]]

PANDAS_CASES = [
    Case("series", "import pandas\nlen(pandas.Series([1, 2, 3]))", expected=3),
    Case(
        "groupby",
        "import pandas\nframe = pandas.DataFrame({'key': list('abab'), 'value': range(4)})\n"
        "frame.groupby('key')['value'].sum().to_dict()",
        expected={"a": 2, "b": 4},
    ),
]
# `INDEX` becomes a different number in each call, so that no cache of compiled code applies.
TRIVIAL_CASES = [
    Case("expression", "1 + 2", expected=3),
    Case("new statements", "step = INDEX\nnames = ['a', 'b']\n{'count': len(names)}", expected={"count": 2}),
]
# It forks on request, so that the fork copies only an interpreter that has pandas. It reaps each child after the reply.
# With `forks_ahead`, two such processes each keep a child that waits for a request.
FORK_SERVER_TEMPLATE = """
import gc, marshal, os, pandas
def run_case():
{body}
gc.freeze()
if {forks_ahead}:
    os.fork()
while {forks_ahead} or os.read(0, 1):
    if not (pid := os.fork()):
        if {forks_ahead} and not os.read(0, 1):
            os._exit(1)
        os.write(1, marshal.dumps(run_case()))
        os._exit(0)
    if os.waitpid(pid, 0)[1]:
        break
"""
LANGCHAIN_TOOL_TEMPLATE = '''
@tool
def search_{index}(query: str, limit: int = 10) -> list[str]:
    """Search the collection number {index}."""
    return [query] * limit
'''


def add_one(value: int) -> int:
    """A host function with a scalar result."""
    return value + 1


def get_record(value: str) -> dict:
    """A host function with a structured result."""
    return {"name": value, "count": 1, "tags": ["a", "b"]}


def format_function_body(source: str) -> str:
    """Return the indented `source`, with a `return` before its last line."""
    statements, _, expression = source.rpartition("\n")
    return textwrap.indent(f"{statements}\nreturn {expression}", "    ")


@contextmanager
def prepare_run_code(case: Case) -> Iterator[Action]:
    """Yield an action that calls `Executor.run_code`."""
    with Executor(requirements=["pandas"]) as executor:
        yield lambda: executor.run_code(case.operation).value


@contextmanager
def prepare_call_scope(case: Case) -> Iterator[Action]:
    """Yield an action that calls a pandas tool with `scope="call"`."""
    import_line, _, source = case.operation.partition("\n")
    Path("pandas_tool.py").write_text(f"{import_line}\ndef run_case():\n{format_function_body(source)}\n")
    with Executor("pandas_tool.py", requirements=["pandas"], policy=Policy(scope="call")) as executor:
        yield partial(executor.run, "run_case")


@contextmanager
def prepare_bare_fork(case: Case, forks_ahead: bool = False) -> Iterator[Action]:
    """Yield an action that runs `case` in a fork of a process that has imported pandas."""
    source = FORK_SERVER_TEMPLATE.format(body=format_function_body(case.operation), forks_ahead=forks_ahead)
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", source], stdin=pipe, stdout=pipe, bufsize=0) as process:
        yield lambda: process.stdin.write(b"x") and marshal.loads(process.stdout.read(4096))


@contextmanager
def prepare_forkserver(case: Case) -> Iterator[Action]:
    """Yield an action that starts a process from `multiprocessing`'s forkserver, which has preloaded pandas."""
    # Without this module, the first garbage collection in a child would copy the heap.
    Path("freeze_heap.py").write_text("import gc\ngc.freeze()\n")
    sys.path.append(str(Path.cwd()))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "multiprocessing.popen_forkserver", "pandas", "freeze_heap"])
    source = f"def run_case():\n{format_function_body(case.operation)}\nwriter.send(run_case())"

    def run_process() -> object:
        reader, writer = context.Pipe(duplex=False)
        with reader, writer:
            context.Process(target=exec, args=(source, {"writer": writer})).start()
            return reader.recv()

    yield run_process


def generate_langchain_cases() -> Iterator[Case]:
    """Write modules with 2 and 100 LangChain tools, and yield their cases."""
    for tool_count in (2, 100):
        tools = "".join(LANGCHAIN_TOOL_TEMPLATE.format(index=index) for index in range(tool_count))
        Path(f"chain_{tool_count}.py").write_text(f"from langchain_core.tools import tool\n{tools}")
        yield Case(f"{tool_count} tools", f"chain_{tool_count}", expected=tool_count)


def time_schemas(case: Case) -> Measured:
    """Time a new executor up to the schemas of the module of `case`."""
    start_time = time.perf_counter()
    with Executor(f"{case.operation}.py", requirements=["langchain-core"]) as executor:
        schemas = executor.schemas("openai")
        return Measured(time.perf_counter() - start_time, len(schemas))


def import_in_plain_python(case: Case) -> int:
    """Import the module of `case` in a new Python, which skips its finalization, and return the number of tools."""
    source = f"import os, {case.operation} as tools; os._exit(sum(name.startswith('search') for name in vars(tools)))"
    return subprocess.call([sys.executable, "-c", source])


@contextmanager
def start_toolrun(functions: dict[str, Callable]) -> Iterator[SessionOpener]:
    """A session is a workspace."""

    @contextmanager
    def open_session() -> Iterator[CodeRunner]:
        with executor.create_workspace(functions=functions or None) as workspace:
            yield lambda source: workspace.run_code(source).value

    with Executor(requirements=["pandas"]) as executor:
        yield open_session


@contextmanager
def start_monty(functions: dict[str, Callable]) -> Iterator[SessionOpener]:
    """A session is a checkout from a pool of running workers, which are never replaced."""
    from pydantic_monty import Monty

    @contextmanager
    def open_session() -> Iterator[CodeRunner]:
        with pool.checkout(limits={"max_suspensions": 2**31 - 1}) as session:
            yield partial(session.feed_run, external_lookup=functions) if functions else session.feed_run

    with Monty(max_checkouts_per_worker=None) as pool:
        yield open_session


@cache
def create_eryx_factory() -> Any:
    """Return a factory of Eryx sessions that caches its compiled runtime. It is saved, because its build is slow."""
    import eryx

    path = ENVIRONMENTS_DIRECTORY / f"eryx-factory-{eryx.__version__}"
    if not path.exists():
        eryx.SandboxFactory().save("factory")
        shutil.move("factory", path)
    return eryx.SandboxFactory.load(path, cache=True)


@contextmanager
def start_eryx(functions: dict[str, Callable], uses_factory: bool = False) -> Iterator[SessionOpener]:
    """Eryx returns the variable `result`, and its callbacks are awaited with keyword arguments."""
    import eryx

    callbacks = [{"name": name, "fn": function, "description": ""} for name, function in functions.items()]
    create_session = create_eryx_factory().create_session if uses_factory else eryx.Session

    @contextmanager
    def open_session() -> Iterator[CodeRunner]:
        session = create_session(callbacks=callbacks or None)

        def run_code(source: str) -> object:
            if functions:
                source = re.sub(rf"({'|'.join(functions)})\(", r"await \1(value=", source)
            statements, _, expression = source.rpartition("\n")
            return session.execute(f"{statements}\nresult = {expression}").result

        yield run_code

    yield open_session


@contextmanager
def start_ipykernel(functions: dict[str, Callable]) -> Iterator[SessionOpener]:
    """A session is a new kernel without a history, which is reached through Unix sockets.

    The value is a user expression in the reply. That needs neither the output channel nor `wait_for_ready`, which
    always sleeps for 0.2 s.
    """
    import zmq
    from jupyter_client import KernelManager

    kernel_ids = itertools.count()
    context = zmq.Context()
    # By default, a client tries to connect to a starting kernel only every 100 ms.
    context.setsockopt(zmq.RECONNECT_IVL, 5)

    @contextmanager
    def open_session() -> Iterator[CodeRunner]:
        manager = KernelManager(transport="ipc", ip=f"kernel-{next(kernel_ids)}")
        manager.start_kernel(extra_arguments=["--HistoryManager.enabled=False"], stderr=subprocess.DEVNULL)
        client = manager.client(context=context)
        client.start_channels(iopub=False, stdin=False, hb=False, control=False)

        def run_code(source: str) -> object:
            statements, _, expression = source.rpartition("\n")
            client.execute(statements, silent=True, user_expressions={"value": expression})
            reply = client.get_shell_msg(timeout=60)
            return ast.literal_eval(reply["content"]["user_expressions"]["value"]["data"]["text/plain"])

        try:
            yield run_code
        finally:
            client.shell_channel.stop()
            manager.shutdown_kernel(now=True)

    yield open_session


@contextmanager
def prepare_open_session(start_engine: Engine, case: Case) -> Iterator[Action]:
    """Yield an action that runs the source of `case` in one session, whose host functions are its arguments."""
    indexes = map(str, itertools.count())
    with start_engine(case.arguments or {}) as open_session, open_session() as run_code:
        yield lambda: run_code(case.operation.replace("INDEX", next(indexes)))


@contextmanager
def prepare_new_session(start_engine: Engine, case: Case) -> Iterator[Action]:
    """Yield an action that times a new session up to the result of the source of `case`."""
    indexes = map(str, itertools.count())

    def time_first_result() -> object:
        source = case.operation.replace("INDEX", next(indexes))
        start_time = time.perf_counter()
        with open_session() as run_code:
            result = run_code(source)
            return Measured(time.perf_counter() - start_time, result)

    with start_engine({}) as open_session:
        yield time_first_result


def compare_imports() -> None:
    """Report the rows for code and tools that import pandas or LangChain."""
    forks = (
        Peer("Bare fork", prepare_bare_fork, target=1.25),
        Peer("Bare fork, made ahead", partial(prepare_bare_fork, forks_ahead=True)),
        Peer("Preloaded forkserver", prepare_forkserver),
    )
    schedule = Schedule(round_seconds=0.15)
    for title, factory in (
        ("`run_code` that imports pandas, after the first", prepare_run_code),
        ('A pandas tool with `scope="call"`', prepare_call_scope),
    ):
        run_comparison(title, PANDAS_CASES, factory, *forks, schedule=schedule)
    run_comparison(
        "A new executor and `schemas()` for a LangChain file with 2 or 100 tools",
        generate_langchain_cases(),
        create_factory(time_schemas),
        Peer("One import in plain Python", create_factory(import_in_plain_python), target=1.1),
        schedule=Schedule(warm_up_count=1, round_count=3),
    )


def compare_workspaces() -> None:
    """Report the rows for workspaces."""

    def bind_engines(prepare_session: Callable) -> list[Callable]:
        return [
            partial(prepare_session, engine) for engine in (start_toolrun, start_eryx, start_monty, start_ipykernel)
        ]

    toolrun, eryx, monty, ipykernel = bind_engines(prepare_open_session)
    peers = Peer("Eryx", eryx, target=0.5), Peer("Monty", monty), Peer("ipykernel", ipykernel)
    run_comparison("A trivial `run_code` in a workspace", TRIVIAL_CASES, toolrun, *peers)
    call_count = scale_count(500)
    cases = [
        Case(
            function.__name__,
            f"total = 0\nfor _ in range({call_count}):\n    {statement}\ntotal",
            {function.__name__: function},
            expected=call_count,
            item_count=call_count,
        )
        for function, statement in (
            (add_one, "total = add_one(total)"),
            (get_record, "record = get_record('key')\n    total += record['count']"),
        )
    ]
    run_comparison(
        "A host function called from code", cases, toolrun, Peer("Monty", monty, target=0.5), Peer("Eryx", eryx)
    )

    toolrun, eryx, monty, ipykernel = bind_engines(prepare_new_session)
    eryx_from_factory = partial(prepare_new_session, partial(start_eryx, uses_factory=True))
    run_comparison(
        "A new workspace to its first result, 100 ms apart",
        TRIVIAL_CASES,
        toolrun,
        Peer("Eryx", eryx, eryx_from_factory, target=0.5),
        Peer("Monty", monty),
        schedule=Schedule(round_count=3, round_seconds=0.3, pause_seconds=0.1, timeout_seconds=240),
    )
    run_comparison(
        "A new workspace with pandas to its first result, 1 s apart",
        PANDAS_CASES,
        toolrun,
        Peer("ipykernel", ipykernel, target=0.05),
        schedule=Schedule(warm_up_count=1, round_count=3, pause_seconds=1),
    )


def main() -> None:
    """Report the suite's rows."""
    compare_imports()
    compare_workspaces()


if __name__ == "__main__":
    run_suite(main)
