"""A local server that speaks OpenAI's Chat Completions protocol, and keeps its own accounts."""

import json
import threading
import time
from collections import Counter
from contextlib import contextmanager
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-test-4f9a7c1e2b"
# The list prices of gpt-5, for a million tokens.
INPUT_PRICE, OUTPUT_PRICE = Decimal("1.25"), Decimal(10)


def cost_of(usage):
    spent = usage["prompt_tokens"] * INPUT_PRICE + usage["completion_tokens"] * OUTPUT_PRICE
    return spent / 10**6


class ChatServer(ThreadingHTTPServer):
    """It looks up each ticket's order, refunds those whose text says so, and then replies.

    `refusals` has the (status, code, headers) to answer with first. Each `busy_every`-th request
    gets a 429. `served` counts the paid replies, by the ticket and the turn.
    """

    request_queue_size = 256

    def __init__(self, refusals=(), busy_every=0, seconds=0.0, reports_usage=True):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.refusals, self.busy_every, self.seconds = list(refusals), busy_every, seconds
        self.reports_usage = reports_usage
        self.served, self.costs, self.arrivals, self.ports = Counter(), {}, [], set()
        self.tokens = self.refused = 0
        self.lock = threading.Lock()

    @property
    def cost(self):
        return float(sum(self.costs[turn] * count for turn, count in self.served.items()))

    def handle_error(self, request, client_address):
        """A client that is killed resets its connections."""

    def reply_to(self, request, key, port):
        with self.lock:
            self.arrivals.append(time.monotonic())
            self.ports.add(port)
            refusal = self._refusal(key)
        if refusal is not None:
            status, code, headers = refusal
            return status, headers, {"error": {"message": code, "type": code, "code": code}}
        time.sleep(self.seconds)
        messages = request["messages"]
        ticket = next(each["content"] for each in messages if each["role"] == "user")
        turn = sum(each["role"] == "assistant" for each in messages)
        usage = {"prompt_tokens": 100 * len(messages) + len(ticket), "completion_tokens": 20}
        usage["total_tokens"] = sum(usage.values())
        with self.lock:
            self.served[ticket, turn] += 1
            self.costs[ticket, turn] = cost_of(usage)
            self.tokens += usage["total_tokens"]
        message = {"role": "assistant", **_turn_of(ticket, turn, messages[-1]["content"])}
        reason = "tool_calls" if "tool_calls" in message else "stop"
        reply = {
            "id": f"chatcmpl-{time.monotonic_ns()}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": request["model"],
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        }
        return 200, {}, reply | ({"usage": usage} if self.reports_usage else {})

    def _refusal(self, key):
        refusal = None
        if key != f"Bearer {KEY}":
            refusal = 401, "invalid_api_key", {}
        elif self.refusals:
            refusal = self.refusals.pop(0)
        elif self.busy_every and len(self.arrivals) % self.busy_every == 0:
            refusal = 429, "rate_limit_exceeded", {"retry-after-ms": "200"}
        self.refused += refusal is not None
        return refusal


def _turn_of(ticket, turn, last):
    tools = ["look_up", "refund"] if "refund" in ticket else ["look_up"]
    if turn >= len(tools):
        return {"content": f"Dear customer: {last}"}
    function = {"name": tools[turn], "arguments": json.dumps({"order": ticket.split()[-1]})}
    call = {"id": f"call_{time.monotonic_ns()}", "type": "function", "function": function}
    return {"content": None, "tool_calls": [call]}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key, port = self.headers["Authorization"], self.client_address[1]
        status, headers, reply = self.server.reply_to(request, key, port)
        body = json.dumps(reply).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_arguments):
        pass


@contextmanager
def chat_server(**options):
    with ChatServer(**options) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
