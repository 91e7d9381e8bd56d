"""A Chat Completions server on loopback."""

import contextlib
import inspect
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from depute import ToolCall


class Server(ThreadingHTTPServer):
    """Gives the scripted replies in order, and then whatever `otherwise` makes of the request.

    A reply is a text, a call, a list of calls, an HTTP status, or a function of the request's body.
    A tuple is a status, a content type and a body.
    A generator's pieces are streamed as it yields them, and at a piece of None the stream breaks.
    """

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.headers, self.replies = [], [], []
        self.otherwise = "Done."
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def script(self, *replies):
        self.replies += replies

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        self.server.headers.append(self.headers)
        reply = self.server.replies.pop(0) if self.server.replies else self.server.otherwise
        reply = reply(body) if callable(reply) else reply
        # A cancelled run has hung up.
        with contextlib.suppress(ConnectionError):
            if isinstance(reply, int):
                self.send(reply, "application/json", json.dumps({"error": {"message": "No."}}))
            elif isinstance(reply, tuple):
                self.send(*reply)
            elif inspect.isgenerator(reply):
                self.send(200, "text/event-stream", "")
                for piece in reply:
                    if piece is None:
                        return
                    self.wfile.write(event({"choices": [{"delta": {"content": piece}}]}).encode())
                self.wfile.write(render("", {**body, "stream": True})[1].encode())
            else:
                self.send(200, *render(reply, body))

    def send(self, status, kind, text):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def render(reply, request):
    calls = [] if isinstance(reply, str) else [reply] if isinstance(reply, ToolCall) else reply
    message = {"content": None if calls else reply}
    for index, call in enumerate(calls):
        function = {"name": call.name, "arguments": json.dumps(call.input)}
        id = f"call_{len(request['messages'])}_{index}"
        message.setdefault("tool_calls", []).append(
            {"index": index, "id": id, "function": function}
        )
    choice = {"finish_reason": "tool_calls" if calls else "stop"}
    usage = {"prompt_tokens": 10, "completion_tokens": 2}
    if not request.get("stream"):
        body = {"choices": [{**choice, "message": message}], "usage": usage}
        return "application/json", json.dumps(body)
    deltas = (
        [message] if calls else [{"content": reply[i : i + 4]} for i in range(0, len(reply), 4)]
    )
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    events = map(event, [*chunks, {"choices": [choice], "usage": usage}])
    return "text/event-stream", "".join(events) + "data: [DONE]\n\n"


def event(chunk):
    return f"data: {json.dumps(chunk)}\n\n"


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        assert (self.path, self.headers["x-team"]) == ("/v1/traces", "ours")
        self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass
