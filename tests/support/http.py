"""A local HTTP server that gives what a function says."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def http_server(respond):
    """`respond(headers, body)` gives a status, headers and JSON."""
    return raw_server(
        lambda _method, _path, headers, sent: respond(headers, json.loads(sent or "{}"))
    )


@contextmanager
def raw_server(respond):
    """`respond(method, path, headers, bytes)` may also give bytes, or None to hang up."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if (response := respond(self.command, self.path, self.headers, sent)) is None:
                return
            status, headers, reply = response
            body = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
            self.send_response(status)
            for name, value in {
                "Content-Type": "application/json",
                "Content-Length": len(body),
                **headers,
            }.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_HEAD = do_DELETE = do_POST  # noqa: N815

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, request, client_address):
            """A client that has timed out, or was killed, resets its connection."""

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
