"""A loopback server that implements each model API. It responds with the scripted calls, and then with `FINAL_TEXT`."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FINAL_TEXT = "All done"


def build_chat_completion(calls):
    calls = [
        {"id": f"c{index}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for index, (name, arguments) in enumerate(calls)
    ]
    message = {"role": "assistant"} | ({"content": None, "tool_calls": calls} if calls else {"content": FINAL_TEXT})
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    return {
        "id": "1",
        "object": "chat.completion",
        "created": 1,
        "model": "m",
        "choices": [choice],
        "usage": usage,
    }


def build_openai_response(calls):
    output = [
        {
            "type": "function_call",
            "id": f"fc{index}",
            "call_id": f"c{index}",
            "name": name,
            "arguments": json.dumps(arguments),
        }
        for index, (name, arguments) in enumerate(calls)
    ]
    text = {"type": "output_text", "text": FINAL_TEXT, "annotations": []}
    message = {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": [text]}
    return {
        "id": "1",
        "object": "response",
        "created_at": 1,
        "model": "m",
        "status": "completed",
        "output": output or [message],
    }


def build_anthropic_message(calls):
    tool_uses = [
        {"type": "tool_use", "id": f"c{index}", "name": name, "input": arguments}
        for index, (name, arguments) in enumerate(calls)
    ]
    thinking = {"type": "thinking", "thinking": "", "signature": "c2ln"}
    content = [thinking, {"type": "text", "text": "Let me see" if calls else FINAL_TEXT}, *tool_uses]
    return {"id": "1", "type": "message", "role": "assistant", "model": "m", "content": content}


def build_gemini_response(calls):
    parts = [
        {"functionCall": {"id": f"c{index}", "name": name, "args": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"candidates": [{"content": {"role": "model", "parts": parts or [{"text": FINAL_TEXT}]}}]}


def build_interaction(calls):
    steps = [
        {"type": "function_call", "id": f"c{index}", "name": name, "arguments": arguments}
        for index, (name, arguments) in enumerate(calls)
    ]
    model_output = {"type": "model_output", "content": [{"type": "text", "text": FINAL_TEXT}]}
    return {
        "id": "interaction-1",
        "status": "requires_action" if calls else "completed",
        "steps": [{"type": "thought", "signature": "c2ln"}, *(steps or [model_output])],
    }


def is_rejected_chat_request(request):
    """OpenAI's models from GPT-5.6 on reason by default, and Chat Completions then rejects function tools."""
    default_effort = "medium" if request["model"].startswith(("gpt-5.6", "gpt-6")) else "none"
    return bool(request.get("tools")) and request.get("reasoning_effort", default_effort) != "none"


class ScriptedModel(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.calls, self.requests = [], []


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        builders = {
            "completions": build_chat_completion,
            "responses": build_openai_response,
            "messages": build_anthropic_message,
            "interactions": build_interaction,
        }
        build_response = builders.get(self.path.rpartition("/")[2], build_gemini_response)
        if build_response is build_chat_completion and is_rejected_chat_request(self.server.requests[-1]):
            self.send_error(400, "Function tools need reasoning_effort 'none'")
            return
        calls, self.server.calls = self.server.calls, []
        # LangChain replaces an earlier message that has the same response ID.
        body = json.dumps(build_response(calls) | {"id": f"response-{len(self.server.requests)}"}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
