"""Stand-ins for a model provider's server, for `http.http_server`."""

import threading
import time
from bisect import bisect_left


class LimitedServer:
    """Gives 429 for a request that would be one too many in the last `seconds`."""

    def __init__(self, requests, seconds):
        self.requests, self.seconds = requests, seconds
        self.times, self.refused = [], 0
        self._lock = threading.Lock()

    def respond(self, _headers, _body):
        with self._lock:
            now = time.time()
            if len(self.times) - bisect_left(self.times, now - self.seconds) >= self.requests:
                self.refused += 1
                return 429, {"Retry-After": "1"}, {}
            self.times.append(now)
        return 200, {}, {}

    def share_used(self, start, end):
        served = bisect_left(self.times, end) - bisect_left(self.times, start)
        return served / ((end - start) * self.requests / self.seconds)


class EmbeddingServer:
    """Speaks OpenAI's `POST /v1/embeddings`. A text's vector holds the number that it ends in."""

    def __init__(self, delay):
        self.requests, self._delay = [], delay

    def respond(self, _headers, body):
        texts = body["input"]
        self.requests.append(texts)
        time.sleep(self._delay)
        data = [
            {"object": "embedding", "index": index, "embedding": [float(text.split()[-1]), 0.5]}
            for index, text in enumerate(texts)
        ]
        usage = {"prompt_tokens": 2 * len(texts), "total_tokens": 2 * len(texts)}
        return 200, {}, {"object": "list", "data": data, "model": body["model"], "usage": usage}
