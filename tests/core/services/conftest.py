from contextlib import ExitStack

import pytest

from tests.support.http import http_server


class Scripted:
    """A server that gives these replies in turn, and the last one from then on."""

    def __init__(self, replies):
        self.replies, self.requests = list(replies), []

    def respond(self, _headers, body):
        self.requests.append(body)
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        return reply(body) if callable(reply) else reply


@pytest.fixture
def serve(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with ExitStack() as stack:

        def start(*replies):
            server = Scripted(replies)
            server.url = f"http://127.0.0.1:{stack.enter_context(http_server(server.respond))}"
            return server

        yield start
