"""Loopback servers: a generic HTTP server, a Tools Registry with its real routes and responses, and a chat model."""

import email.parser
import functools
import io
import json
import re
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from support.package_samples import build_zip, to_bytes

STRING_FIELDS = """tool_id tool_search_description tool_type tool_man_page_doc tool_execution_mode
    tool_policy_rule_uri tool_source_code_link tool_service_url tool_system_function_rpc_id
    tool_validation_policy_rule_uri tool_validation_mode tool_runtime_type"""
OBJECT_FIELDS = """tool_metadata tool_api_spec tool_custom_actions_dsl_map default_tool_usage_credentials
    tool_settings tool_parameters"""
EMPTY_RECORD = dict.fromkeys(STRING_FIELDS.split(), "") | {name: {} for name in OBJECT_FIELDS.split()}
EMPTY_RECORD["tool_tags"] = []


class RouteHandler(BaseHTTPRequestHandler):
    def dispatch_request(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.route = unquote(urlsplit(self.path).path)
        self.server.requests.append(self)
        reply = self.server.pages.get(self.route) or self.server.handle_default_route
        if reply := reply(self) if callable(reply) else reply:
            self.send_reply(*reply)

    def send_reply(self, status, body, headers=None):
        body = to_bytes(body) if isinstance(body, str | bytes) else json.dumps(body).encode()
        self.send_response(status)
        defaults = {"Content-Length": len(body), "Content-Type": "application/json"}
        for name, value in (defaults | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = dispatch_request

    def log_message(self, *arguments):
        pass


class LoopbackServer(ThreadingHTTPServer):
    """`pages` maps a path to `(status, body[, headers])`, or to a function of the request."""

    def __init__(self, handler=RouteHandler, address="127.0.0.1"):
        super().__init__((address, 0), handler)
        self.url = f"http://{address}:{self.server_port}"
        self.pages, self.requests = {}, []
        self.stopped = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def handle_default_route(self, request):
        return 404, "<html>Not Found</html>"

    def stop(self):
        self.stopped.set()
        self.shutdown()
        self.server_close()

    def __exit__(self, *exception):
        self.stop()

    def handle_error(self, request, address):
        """Ignore the connection errors that occur when a client rejects a response and disconnects."""


def start_static_server(directory):
    return LoopbackServer(functools.partial(SimpleHTTPRequestHandler, directory=directory))


class FakeRegistry(LoopbackServer):
    def __init__(self, address="127.0.0.1"):
        super().__init__(address=address)
        self.records = {}

    def add_package(self, files, **record_overrides):
        code = {name: content for name, content in files.items() if name.startswith("code/")}
        return self.store_record(json.loads(files["spec.json"]), build_zip(code), record_overrides)

    def store_record(self, spec, archive, record_overrides):
        path = f"/assets/{len(self.pages)}.zip"
        self.pages[path] = (200, archive)
        record = {name: spec.get(name, empty) for name, empty in EMPTY_RECORD.items()}
        self.records[spec["tool_id"]] = record | {"tool_source_code_link": self.url + path} | record_overrides

    def handle_default_route(self, request):
        tool_id = request.route.removeprefix("/tools/")
        match request.command, request.route:
            case "POST", "/tools/upload":
                return self.handle_upload(request)
            case "POST", "/tools/query/generic":
                query = json.loads(request.body).items()
                return 200, [
                    record
                    for record in self.records.values()
                    if all(matches_condition(record, *clause) for clause in query)
                ]
            case _ if "/" in tool_id:
                return super().handle_default_route(request)
            case _ if tool_id not in self.records:
                return 404, {"error": "Tool not found"}
            case "PUT", _:
                self.records[tool_id] |= json.loads(request.body)
                return 200, {"message": "Tool updated"}
            case "DELETE", _:
                del self.records[tool_id]
                return 200, {"message": "Tool deleted"}
        return 200, self.records[tool_id]

    def handle_upload(self, request):
        header = f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode()
        (part,) = email.parser.BytesParser().parsebytes(header + request.body).get_payload()
        if part.get_param("name", header="content-disposition") != "file":
            return 400, {"error": "No file"}
        bundle = zipfile.ZipFile(io.BytesIO(part.get_payload(decode=True)))
        spec = json.loads(bundle.read("spec.json"))
        if spec["tool_id"] in self.records:
            return 500, {"error": "Failed to process tool package"}
        self.store_record(spec, bundle.read("tool.zip"), {"tool_man_page_doc": bundle.read("tool.md").decode()})
        return 200, {"message": "Tool registered", "tool_id": spec["tool_id"]}


def matches_condition(record, field, condition):
    """Evaluate one clause of a MongoDB filter. Only the operators that the client sends are supported."""
    value = functools.reduce(lambda inner, name: (inner or {}).get(name), field.split("."), record)
    match condition:
        case {"$in": options}:
            return any(option in value for option in options)
        case {"$regex": pattern, "$options": "i"}:
            return re.search(pattern, value, re.IGNORECASE)
    return value == condition


class FakeChatModel(LoopbackServer):
    """A Chat Completions server that enforces the documented limits and responds with the call in `choice`."""

    api_key = "sk-canary-key"
    choice = ("text-stats", {})

    def handle_default_route(self, request):
        if request.route != "/v1/chat/completions":
            return super().handle_default_route(request)
        if request.headers["Authorization"] != f"Bearer {self.api_key}":
            return self.build_error_response(401, f"Incorrect API key provided: {request.headers['Authorization'][7:]}")
        self.last_request = json.loads(request.body)
        functions = [tool["function"] for tool in self.last_request["tools"]]
        names = [function["name"] for function in functions]
        if not 0 < len(names) <= 128 or len(set(names)) < len(names):
            return self.build_error_response(400, "Invalid 'tools': too many, too few or repeated")
        if not all(re.fullmatch("[a-zA-Z0-9_-]{1,64}", name) for name in names):
            return self.build_error_response(400, "Invalid 'tools[0].function.name'")
        rules = [rule for function in functions for rule in function["parameters"]["properties"].values()]
        if any(rule.get("type") == "array" and "items" not in rule for rule in rules):
            return self.build_error_response(400, "Invalid schema for function: array schema missing items")
        message = {"role": "assistant", "content": "I cannot."}
        if self.choice:
            name, arguments = self.choice
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            call = {"id": "call_1", "type": "function", "function": {"name": name, "arguments": text}}
            message |= {"content": None, "tool_calls": [call]}
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if self.choice else "stop"}
        return 200, {"id": "c", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice]}

    def build_error_response(self, status, message):
        return status, {"error": {"message": message, "type": "invalid_request_error", "code": None}}
