"""A small OpenAI-compatible engine that records what reaches it."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Received(NamedTuple):
    path: str
    headers: dict
    body: bytes


class Upstream(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.received = []
        # A stream pauses after its first event while this is clear.
        self.go_on = threading.Event()
        self.go_on.set()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.go_on.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self._read_body()
        self.server.received.append(Received(self.path, dict(self.headers), body))
        streams = b'"stream":true' in body.replace(b" ", b"")
        parts = [_event("first"), _event("second"), b"data: [DONE]\n\n"] if streams else [_ANSWER]
        self.send_response(200)
        self.send_header("content-type", "text/event-stream" if streams else "application/json")
        self.send_header("content-length", str(sum(map(len, parts))))
        self.end_headers()
        for part in parts:
            self.wfile.write(part)
            self.server.go_on.wait(120)

    do_GET = do_OPTIONS = do_POST

    def _read_body(self):
        if "transfer-encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        while self.rfile.readline().strip():
            pass
        return b"".join(chunks)

    def log_message(self, *_):
        pass


def _event(text):
    return f"data: {json.dumps({'choices': [{'index': 0, 'text': text}]})}\n\n".encode()


_ANSWER = json.dumps({"choices": [{"index": 0, "text": "from the engine"}]}).encode()
