"""`on_output` and `on_progress`. A tool waits for a file that a callback creates, so late delivery is a timeout."""

import asyncio
import threading
import time

import pytest

from support.waiting import wait_until
from toolrun import Executor, InvalidPolicy, LimitExceeded, WorkerCrashed

TOKEN = "sk-live-0123456789"
WAIT_SOURCE = """
import os, time
print("waiting", end="")
while not os.path.exists("signals/continue"):
    time.sleep(0.005)
print(" done")
"""
TOOLS = f"""
    import asyncio, logging, os, subprocess, sys, time

    def wait_for_signal():
        exec({WAIT_SOURCE!r})

    async def wait_for_signal_async():
        await asyncio.to_thread(wait_for_signal)

    def yield_after_signal():
        wait_for_signal()
        yield 1

    def write_everywhere():
        print("out")
        print("err", file=sys.stderr)
        subprocess.run(["echo", "child"])

    def yield_token_characters():
        for character in os.environ["API_TOKEN"] + " sk":
            print(character, end="")
            yield

    def print_and_exit():
        print("last: sk-", end="")
        os._exit(3)

    def print_lines(count: int):
        print("first")
        while not os.path.exists("signals/continue"):
            time.sleep(0.005)
        for _ in range(count):
            print("x" * 1023)
        print("last")
        open("signals/done", "w").close()

    def report_progress():
        logger = logging.getLogger("toolrun.progress")
        logger.info("step %d", 1, extra={{"progress": 1, "total": 3}})
        while not os.path.exists("signals/continue"):
            time.sleep(0.005)
        logger.info(os.environ["API_TOKEN"])
        logger.info("y" * 995 + os.environ["API_TOKEN"], extra={{"progress": 2.5, "total": float("nan")}})
"""


class Recorder:
    """Records the callbacks, each of which lets the tool continue."""

    def __init__(self, signal_directory):
        self.signal_directory, self.outputs, self.reports, self.threads = signal_directory, [], [], set()

    def record_output(self, *arguments):
        self.outputs.append(arguments)
        self.threads.add(threading.current_thread())
        (self.signal_directory / "continue").touch()

    def record_progress(self, *arguments):
        self.reports.append(arguments)
        (self.signal_directory / "continue").touch()

    def get_text(self, stream="stdout"):
        return "".join(text for _, name, text in self.outputs if name == stream)


@pytest.fixture
def recorder(project):
    (project / "signals").mkdir()
    return Recorder(project / "signals")


@pytest.fixture
def create_live_executor(create_executor, recorder):
    def create_with_callbacks(on_output=recorder.record_output, source=TOOLS):
        options = {"on_output": on_output, "on_progress": recorder.record_progress}
        return create_executor(source, options, write=["signals"], env={"API_TOKEN": TOKEN})

    return create_with_callbacks


async def collect_items(items):
    return [item async for item in items]


CALLS = {
    "run": lambda executor: executor.run("wait_for_signal"),
    "arun": lambda executor: asyncio.run(executor.arun("wait_for_signal")),
    "async tool": lambda executor: executor.run("wait_for_signal_async"),
    "map": lambda executor: list(executor.map("wait_for_signal", [{}])),
    "stream": lambda executor: list(executor.stream("yield_after_signal")),
    "astream": lambda executor: asyncio.run(collect_items(executor.astream("yield_after_signal"))),
    "run_code": lambda executor: executor.run_code(WAIT_SOURCE),
    "workspace": lambda executor: executor.create_workspace(directory=".").run_code(WAIT_SOURCE),
}


@pytest.mark.parametrize("interface", CALLS)
def test_output_arrives_while_call_runs(create_live_executor, recorder, interface):
    CALLS[interface](create_live_executor())
    assert recorder.outputs[0][1:] == ("stdout", "waiting")
    assert recorder.get_text() == "waiting done\n"


def test_callback_receives_alias_and_same_text_as_result_on_caller_thread(create_live_executor, recorder):
    executor = create_live_executor(source=f"{TOOLS}\n    print('imported')")
    executor.add("write_everywhere", alias="writer")
    result = executor.call("writer")
    assert result.stdout == recorder.get_text() == "imported\nout\nchild\n"
    assert result.stderr == recorder.get_text("stderr") == "err\n"
    assert {tool for tool, _, _ in recorder.outputs} == {"writer"}
    assert recorder.threads == {threading.current_thread()}


def test_credential_that_is_split_between_stream_items_is_redacted(create_live_executor, recorder):
    list(create_live_executor().stream("yield_token_characters"))
    assert recorder.get_text() == "[redacted] sk"


def test_held_text_is_delivered_after_crash(create_live_executor, recorder):
    with pytest.raises(WorkerCrashed):
        create_live_executor().run("print_and_exit")
    assert recorder.get_text() == "last: sk-"


def test_progress_arrives_while_call_runs_and_is_redacted(create_live_executor, recorder):
    result = create_live_executor().call("report_progress")
    assert recorder.reports == [
        ("report_progress", 1, 3, "step 1"),
        ("report_progress", 2, None, "[redacted]"),
        ("report_progress", 2.5, None, "y" * 995 + "[redacted]\n[...]\n"),
    ]
    assert (result.stdout, result.stderr) == ("", "")


def test_failing_callback_is_logged_once_and_call_succeeds(create_live_executor, caplog):
    assert create_live_executor(lambda *arguments: 1 / 0).call("write_everywhere").stderr == "err\n"
    assert caplog.text.count("The `on_output` callback failed") == 1


def test_blocked_callback_does_not_block_tool_and_oldest_output_is_dropped(create_live_executor, recorder):
    def block_until_done(*arguments):
        recorder.record_output(*arguments)
        wait_until((recorder.signal_directory / "done").exists, timeout=60)

    create_live_executor(block_until_done).run("print_lines", {"count": 5000}, timeout=60)
    assert recorder.get_text().endswith("x\nlast\n")
    assert 4_000_000 < len(recorder.get_text()) < 4_300_000
    assert "toolrun dropped output here" in recorder.get_text("stderr")


def test_fast_callback_receives_more_than_result_holds(create_live_executor, recorder):
    create_live_executor().run("print_lines", {"count": 3000})
    assert len(recorder.get_text()) == 3000 * 1024 + len("first\nlast\n")


def test_timeout_is_enforced_while_callback_blocks(create_live_executor):
    executor = create_live_executor(lambda *arguments: time.sleep(0.6))
    with pytest.raises(LimitExceeded, match="timeout"):
        executor.run("wait_for_signal", timeout=0.3)


@pytest.mark.parametrize("callback", [collect_items, "print"])
def test_callback_must_be_synchronous_function(project, callback):
    with pytest.raises(InvalidPolicy, match="`on_output` must be a synchronous function"):
        Executor(on_output=callback)
