"""`RateLimit(name)` with no numbers, against a server whose limit it is not told.

Each case is a story of 115 s with the real `httpx` client and an SQLite database. The limit is
halved and then doubled, and at last a new run starts. Each span of `_SPANS` is judged on its own.
"""

from __future__ import annotations

import asyncio
import json
import math
import multiprocessing
import random
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import httpx

import wf_core as wf
from benchmarks.rows import Row
from dev.hidden_limits import Bucket, Window

REQUESTS_A_SECOND = 50
# Each span begins so many seconds after the limit is set to this share, and lasts so many.
_SPANS = ((30, 1.0, 15), (20, 0.5, 15), (20, 1.0, 15))
_FIRST_SECONDS = 3
_TOKENS = (20, 180)
_FOUND = wf.RateLimit("hidden")


@dataclass(frozen=True)
class Case:
    of: str
    has_headers: bool
    processes: int = 1
    kind: type[Bucket | Window] = Bucket

    def __str__(self) -> str:
        how = " in a sliding window" if self.kind is Window else ""
        headers = "with" if self.has_headers else "without"
        many = f", {self.processes} processes" if self.processes > 1 else ""
        return f"a hidden limit on {self.of}{how}, {headers} headers{many}"


_CASES = (
    (Case("requests", True), Case("requests", False), Case("requests", False, kind=Window)),
    (Case("tokens", True), Case("tokens", False)),
    (Case("requests", False, 3), Case("tokens", True, 3)),
)


class _Server(ThreadingHTTPServer):
    """`log` has each request's time, and the share of a second's limit that it got."""

    request_queue_size = 256

    def __init__(self, case: Case) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.case, self.lock = case, threading.Lock()
        self.full_rate = REQUESTS_A_SECOND * (sum(_TOKENS) / 2 if case.of == "tokens" else 1)
        self.limit = case.kind(self.full_rate)
        self.log: list[tuple[float, float]] = []

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that is ended resets its connections."""

    def answer(self, tokens: int) -> tuple[int, dict[str, str]]:
        with self.lock:
            now, of = time.monotonic(), self.case.of
            amount = tokens if of == "tokens" else 1
            wait = self.limit.take(now, amount)
            self.log.append((now, 0 if wait else amount / self.limit.rate))
            whole, left, reset = self.limit.state(now)
        headers = {
            f"x-ratelimit-limit-{of}": str(whole),
            f"x-ratelimit-remaining-{of}": str(left),
            f"x-ratelimit-reset-{of}": f"{reset * 1000:.0f}ms",
            **({"retry-after": str(math.ceil(wait))} if wait else {}),
        }
        return 429 if wait else 200, headers if self.case.has_headers else {}

    def shares(self, start: float, seconds: float) -> tuple[float, float]:
        """The share of the limit that was left unused, and that of the requests refused."""
        got = [share for at, share in self.log if start <= at < start + seconds]
        return max(1 - sum(got) / seconds, 0), got.count(0) / max(len(got), 1)

    def first_request(self, after: float) -> float:
        while not self.log or self.log[-1][0] < after:
            time.sleep(0.01)
        return next(at for at, _ in self.log if at >= after)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def do_POST(self) -> None:
        tokens = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, headers = self.server.answer(tokens)
        time.sleep(0.1 if status == 200 else 0)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": "0"}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_arguments: Any) -> None:
        pass


@wf.node(limit=_FOUND)
async def _ask(number: int) -> None:
    tokens = random.Random(number).randint(*_TOKENS)
    (await wf.context().resources["http"].post("/", json=tokens)).raise_for_status()
    wf.context().charge(tokens=tokens)


@wf.workflow
async def _ask_all() -> None:
    await wf.foreach(range(20_000), _ask, max_active=32)


def _work(url: str, database: str) -> None:
    client = {"http": httpx.AsyncClient(base_url=url, trust_env=False)}
    asyncio.run(wf.execute_workflow_async(_ask_all, {}, database=database, open_resources=client))


def _measure(case: Case, scale: float) -> list[tuple[float, float]]:
    """The shares of each span, and then those of the next run's first seconds."""
    shares = []
    with _Server(case) as server, tempfile.TemporaryDirectory(prefix="wf-bench-") as folder:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        arguments = f"http://127.0.0.1:{server.server_port}", f"{folder}/limits.sqlite"
        for spans in (_SPANS, ((0, 1.0, _FIRST_SECONDS),)):
            spawn = multiprocessing.get_context("spawn").Process
            workers = [spawn(target=_work, args=arguments) for _ in range(case.processes)]
            for worker in workers:
                worker.start()
            now = server.first_request(time.monotonic())
            for lead, share, seconds in spans:
                server.limit.rate = server.full_rate * share
                start, now = now + lead * scale, now + (lead + seconds) * scale
                time.sleep(max(now - time.monotonic(), 0))
                shares.append(server.shares(start, seconds * scale))
            for worker in workers:
                worker.kill()
                worker.join()
            time.sleep(2 * scale)
        server.shutdown()
    return shares


def hidden_limits(scale: float, _rounds: int) -> Iterator[Row]:
    """A row has the worst of a case's spans. The cases of a group run side by side."""
    for cases in _CASES if scale == 1 else [[Case("tokens", True)]]:
        with ThreadPoolExecutor(len(cases)) as pool:
            measured = list(pool.map(_measure, cases, [scale] * len(cases)))
        for case, shares in zip(cases, measured, strict=True):
            unused, refused = (100 * max(each) for each in zip(*shares, strict=True))
            yield Row(f"{case}: left unused", "%", unused, "the limit", 100, "within", 0.15)
            yield Row(f"{case}: refused", "%", refused, "all requests", 100, "within", 0.03)
