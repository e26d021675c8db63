"""An HTTP server on a free loopback port, which answers as a test tells it to."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

STALL, HANG_UP = object(), object()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append({"path": self.path, "headers": self.headers, "body": body})
        reply = self.server.answer(body)
        if reply is STALL:
            self.server.closing.wait()
        elif reply is not HANG_UP:
            status, reply = (reply, {"error": "planted"}) if isinstance(reply, int) else (200, reply)
            content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("Content-Type", "text/html" if isinstance(reply, bytes) else "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class Service(ThreadingHTTPServer):
    """`answer` maps a request's body to a JSON value, an error status, raw bytes, STALL or HANG_UP."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answer, self.requests, self.closing = lambda body: 404, [], threading.Event()


@contextlib.contextmanager
def local_service():
    with Service() as service:
        threading.Thread(target=service.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield service
        finally:
            service.closing.set()
            service.shutdown()
