"""A stand-in for an OpenAI-compatible chat endpoint, on loopback."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Response:
    """Any answer but a plain completion."""

    status: int
    body: object = ""
    headers: dict = field(default_factory=dict)


def completion(message, finish_reason="stop", **fields):
    message = {"content": message} if isinstance(message, str) else message
    choice = {"index": 0, "message": {"role": "assistant"} | message, "finish_reason": finish_reason}
    return Response(200, {"object": "chat.completion", "choices": [choice]} | fields)


class ChatServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, answer, key):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.key = answer, key
        self.url = f"http://127.0.0.1:{self.server_address[1]}/v1"
        self.requests, self.authorizations = [], []


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        sent = self.headers.get("Authorization")
        self.server.requests.append(body)
        self.server.authorizations.append(sent)
        if self.path != "/v1/chat/completions":
            response = Response(404, {"error": {"message": "Unknown path"}})
        elif self.server.key and sent != f"Bearer {self.server.key}":
            response = Response(401, {"error": {"message": f"Incorrect API key provided: {sent}"}})
        else:
            response = self.server.answer(body)
        response = response if isinstance(response, Response) else completion(response)
        data = (response.body if isinstance(response.body, str) else json.dumps(response.body)).encode()
        with suppress(OSError):  # the client may have given up
            self.send_response(response.status)
            for name, value in ({"Content-Length": len(data)} | response.headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def chat_server(answer, key=None):
    """`answer` takes a request's body, and returns a text, an assistant's message or a Response."""
    with ChatServer(answer, key) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
