"""An MCP server with one tool, `echo`. It answers some calls from a timer thread, and therefore out of order."""

import json
import os
import signal
import sys
import threading

from faults import inject_fault

output_lock = threading.Lock()


def write_line(line):
    with output_lock:
        print(line, flush=True)


def send_result(request, result):
    write_line(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}))


def call_tool(request, token, delay_seconds, fault):
    result = {"content": [{"type": "text", "text": token}], "isError": fault == "raise"}
    if fault in ("hang", "cancel"):
        return
    if fault == "junk_lines":
        write_line('not JSON\n{"jsonrpc": \n{"jsonrpc": "2.0", "id": -1, "result": {}}')
    elif fault == "invalid_result":
        result = {"content": 1}
    elif fault == "duplicate_result":
        send_result(request, result)
    elif fault == "flood":
        write_line("x" * 20 * 2**20)
    elif fault == "kill_worker":
        os.kill(os.getppid(), signal.SIGKILL)
        inject_fault("hang")
    elif fault == "close_stdout":
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return
    elif fault != "raise":
        inject_fault("hang" if fault == "ignore_interrupt" else fault, memory_mib=200)
    if delay_seconds:
        threading.Timer(delay_seconds, send_result, [request, result]).start()
    else:
        send_result(request, result)


for line in sys.stdin:
    request = json.loads(line)
    if request["method"] == "initialize":
        version, server_info = request["params"]["protocolVersion"], {"name": "soak", "version": "1"}
        send_result(request, {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": server_info})
    elif request["method"] == "tools/list":
        send_result(request, {"tools": [{"name": "echo", "inputSchema": {"type": "object"}}]})
    elif request["method"] == "tools/call":
        call_tool(request, **request["params"]["arguments"])
    elif "id" in request:
        send_result(request, {})
