"""An HTTP server on a free loopback port, which answers as a test tells it to."""

import contextlib
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

STALL, HANG_UP, TRICKLE, CUT_OFF = object(), object(), object(), object()


@dataclass
class Reply:
    status: int
    body: object = field(default_factory=lambda: {"error": "planted"})
    headers: dict = field(default_factory=dict)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append({"path": self.path, "headers": self.headers, "body": body})
        with self.server.counted():
            reply = self.server.answer(body)
        with contextlib.suppress(ConnectionError):  # the client may have given up
            if reply is STALL:
                self.server.closing.wait()
            elif reply in (TRICKLE, CUT_OFF):
                self.send_head(200, {"Content-Type": "application/json", "Content-Length": "1000000"})
                while reply is TRICKLE and not self.server.closing.wait(0.01):
                    self.wfile.write(b" ")
            elif reply is not HANG_UP:
                self.send_reply(reply)

    def send_reply(self, reply):
        if not isinstance(reply, Reply):
            reply = Reply(reply) if isinstance(reply, int) else Reply(200, reply)
        is_raw = isinstance(reply.body, bytes)
        content = reply.body if is_raw else json.dumps(reply.body).encode()
        headers = {"Content-Type": "text/html" if is_raw else "application/json", "Content-Length": str(len(content))}
        self.send_head(reply.status, headers | {"Retry-After-Ms": "1"} | reply.headers)
        self.wfile.write(content)

    def send_head(self, status, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


class Service(ThreadingHTTPServer):
    """`answer` maps a request's body to a JSON value, an error status, raw bytes, a Reply, or a fault above."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answer, self.requests, self.closing = lambda body: 404, [], threading.Event()
        self.in_flight, self.most_in_flight, self.lock = 0, 0, threading.Lock()

    @contextlib.contextmanager
    def counted(self):
        with self.lock:
            self.in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            yield
        finally:
            with self.lock:
                self.in_flight -= 1


@contextlib.contextmanager
def local_service():
    with Service() as service:
        threading.Thread(target=service.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield service
        finally:
            service.closing.set()
            service.shutdown()
