"""A real HTTP server on loopback that plays a chat service."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "T000-s3cret-t0ken"


class ChatServer:
    """Gives `answers` in turn, each `(status, headers, body)` or the start of that, and then 200.

    While `open` is clear, requests are recorded and get no answer.
    """

    def __init__(self, *answers):
        self.bodies, self.times, self.headers = [], [], []
        self.open = threading.Event()
        self.open.set()
        server, pending = self, list(answers)

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status, headers, text = _filled(*(pending.pop(0) if pending else (200,)))
                server.times.append(time.monotonic())
                server.headers.append(self.headers)
                server.bodies.append(body)
                server.open.wait()
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(text.encode())

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._http.handle_error = lambda *_: None  # a client that has timed out is gone
        self.url = f"http://127.0.0.1:{self._http.server_port}/hooks/{SECRET}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.open.set()
        self._http.shutdown()
        self._http.server_close()


def _filled(status, headers=None, text=""):
    return status, headers or {}, text
