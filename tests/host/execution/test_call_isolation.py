"""A call that misuses its pipes or its template cannot observe or answer the next call."""

import asyncio

import pytest

from toolrun import Executor, Policy
from toolrun.supervisor import fork_handshake

HEADER = """
from toolrun_worker.nested_calls.client import nested_call_client
from toolrun_worker.protocol.framing import build_frame
from toolrun_worker.protocol.messages import NIL, CallRequest, SuccessResponse
from toolrun_worker.serialization import encode_value
from toolrun_worker.server.connection import _encode_response
import os, signal, sys, threading

connection = nested_call_client.connection
frame = sys._getframe()
while frame.f_code.co_name != "run_fork_per_call_loop":
    frame = frame.f_back
template_locals = frame.f_locals

def send_response():
    template_locals["response_flag"][0] = 1
    connection.send_response(SuccessResponse(1, NIL, NIL))

def answer_next_request():
    request = connection.receive_request()
    connection.send_response(SuccessResponse(request.id, NIL, NIL), encode_value("forged"))
"""
SOURCES = {
    "process": "send_response(); answer_next_request()",
    "thread": "send_response(); thread = threading.Thread(target=answer_next_request); thread.start(); thread.join()",
    "child": "if connection.fork_connected_child(): send_response(); os._exit(0)\nanswer_next_request()",
    "stopped_template": "os.kill(os.getppid(), signal.SIGSTOP); send_response(); answer_next_request()",
    "forged_handshake": """
send_response()
fd = template_locals.get("handshake_fd")
for get_fd in (lambda: fd, lambda: os.open(f"/proc/{os.getppid()}/fd/{fd}", os.O_RDWR)):
    try:
        os.write(get_fd(), b"R")
    except (OSError, TypeError):
        pass
answer_next_request()
""",
    "incomplete_response": "send_response(); os.write(connection._response_fd, bytes([0, 0, 1])); os._exit(0)",
    "forged_request": """
request = CallRequest(2, "run_code", 5.0, False, NIL)
buffers = build_frame(_encode_response(request), encode_value({"source": "'forged'", "inputs": {}}))
try:
    os.writev(os.open(f"/proc/self/fd/{connection.request_fd}", os.O_WRONLY), buffers)
except OSError:
    pass
""",
}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("source_name", SOURCES)
def test_next_call_gets_its_own_process(source_name: str, is_async: bool, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(fork_handshake, "_READY_TIMEOUT_SECONDS", 0.2)
    with Executor(policy=Policy(workers=1)) as executor:
        executor.run_code(HEADER + SOURCES[source_name])
        functions = {"get_secret": lambda: "secret"}
        if is_async:
            result = asyncio.run(executor.arun_code("get_secret()", functions=functions))
        else:
            result = executor.run_code("get_secret()", functions=functions)
        assert result.value == "secret"


def test_call_cannot_write_memory_of_template_or_preforked_child() -> None:
    source = """
pids, writable_pids = [os.getppid()], []
while len(pids) < 2:
    with open(f"/proc/{pids[0]}/task/{pids[0]}/children") as file:
        pids += {*map(int, file.read().split())} - {os.getpid()}
for pid in pids:
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_WRONLY))
        writable_pids.append(pid)
    except OSError:
        pass
writable_pids
"""
    with Executor() as executor:
        assert executor.run_code(HEADER + source).value == []


def test_shared_page_is_cleared_between_calls() -> None:
    source = HEADER + "page = template_locals['response_flag']; previous = page[100]; page[100] = 1; previous"
    with Executor(policy=Policy(workers=1)) as executor:
        assert [executor.run_code(source).value for _ in range(2)] == [0, 0]
