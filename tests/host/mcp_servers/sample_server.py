"""An MCP server that needs only the standard library, and can misbehave. Its first argument selects how it starts."""

import base64
import json
import os
import signal
import sys

MODE = sys.argv[1]
PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(8)).decode()
MIXED_CONTENT = [
    {"type": "text", "text": "first", "annotations": {"audience": ["user"], "priority": 0.5}},
    {"type": "image", "data": PNG, "mimeType": "image/png"},
    {"type": "audio", "data": "AAEC", "mimeType": "audio/wav"},
    {"type": "resource", "resource": {"uri": "file:///a", "blob": "AAEC"}},
]
NAMES = ["count", "run", "mixed", "fail", "progress", "ask", "add_tool", "dotted.name", "dotted_name", "x" * 70]
TOOLS = [{"name": name, "description": f"Does {name}.\x1b[2J", "inputSchema": {"type": "object"}} for name in NAMES]
TOOLS.append(
    {
        "name": "add",
        "title": "Addition",
        "annotations": {"readOnlyHint": True},
        "inputSchema": {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]},
        "outputSchema": {"type": "object", "properties": {"result": {"type": "integer"}}},
    }
)
if MODE == "nonconforming":
    TOOLS[0] = {"name": "count", "description": "Cut at \ud83d"}
    TOOLS[1]["inputSchema"] = {"properties": {}}
calls = []


def send_message(**fields):
    print(json.dumps({"jsonrpc": "2.0", **fields}), flush=True)


def build_text_result(value, **fields):
    return {"content": [{"type": "text", "text": value if isinstance(value, str) else json.dumps(value)}], **fields}


def call_tool(name, arguments, meta):
    calls.append(name)
    if name == "add":
        return build_text_result(arguments["a"] + 1, structuredContent={"result": arguments["a"] + 1})
    if name == "run":
        try:
            return build_text_result(eval(arguments["code"], {"os": os, "sys": sys, "signal": signal}))
        except OSError as error:
            return build_text_result(error.strerror, isError=True)
    if name == "mixed":
        return {"content": MIXED_CONTENT}
    if name == "fail":
        return build_text_result("out of stock", isError=True)
    if name == "progress":
        send_message(method="notifications/progress", params={"progressToken": meta["progressToken"], "progress": 1})
    if name == "ask" and MODE == "modern":
        return {"resultType": "input_required", "inputRequests": {"key": {"method": "roots/list"}}}
    if name == "ask":
        send_message(id="request", method="roots/list")
        return build_text_result(json.loads(sys.stdin.readline())["error"]["message"])
    if name == "add_tool":
        TOOLS.append({"name": "added", "inputSchema": {"type": "object"}})
        send_message(method="notifications/tools/list_changed")
    return build_text_result(str(len(calls)) if name == "count" else name)


def handle_request(method, params):
    if method == "initialize" and MODE != "modern":
        server_info = {"name": "sample", "version": "1"}
        return {"protocolVersion": "2024-11-05", "capabilities": {"tools": {}}, "serverInfo": server_info}
    if method == "server/discover":
        return {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}
    if method == "tools/list":
        start_index = int(params.get("cursor", 0))
        cursor = {"nextCursor": str(start_index + 4)} if start_index + 4 < len(TOOLS) else {}
        return {"tools": TOOLS[start_index : start_index + 4], **cursor}
    if method == "tools/call":
        return call_tool(params["name"], params.get("arguments", {}), params.get("_meta", {}))
    return None


if MODE == "crash":
    sys.exit("the database is missing")
print("A banner that is not JSON", flush=True)
for line in sys.stdin:
    if "id" not in (request := json.loads(line)):
        continue
    if (result := handle_request(request["method"], request.get("params", {}))) is None:
        send_message(id=request["id"], error={"code": -32601, "message": "Method not found"})
    elif MODE == "nonconforming":
        send_message(id=str(request["id"]), result={"isError": None} | result)
    else:
        defaults = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"} if MODE == "modern" else {}
        send_message(id=request["id"], result=defaults | result)
