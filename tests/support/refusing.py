"""A server on loopback that refuses every request."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from launching import free_port


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(self.server.status)
        if self.server.status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def address(request):
    """Of a server that answers with that status. Where there is no status, nothing listens."""
    if not isinstance(request.param, int):
        yield f"http://127.0.0.1:{free_port()}"
        return
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        server.status = request.param
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
