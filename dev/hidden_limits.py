"""The ways in which services enforce a limit that they do not tell. The caller has the clock."""

import math
from collections import deque


class Bucket:
    """Refills evenly, and holds `seconds` of its rate. OpenAI and Anthropic limit in this way."""

    def __init__(self, rate, seconds=1.0):
        self.rate, self.seconds = rate, seconds
        self._used = self._at = 0.0

    def take(self, now, amount):
        """Gives 0 if there is room, and otherwise the seconds until there is."""
        whole = self.rate * self.seconds
        self._used = min(max(self._used - (now - self._at) * self.rate, 0), whole)
        self._at = now
        if self._used + amount > whole:
            return (self._used + amount - whole) / self.rate
        self._used += amount
        return 0

    def state(self, _now):
        """The limit, what is left of it, and the seconds until all is free."""
        whole = self.rate * self.seconds
        return round(whole), math.floor(whole - self._used), self._used / self.rate


class Window:
    """Counts what it has served in the last `seconds`."""

    def __init__(self, rate, seconds=1.0):
        self.rate, self.seconds = rate, seconds
        self._served, self._used = deque(), 0

    def take(self, now, amount):
        while self._served and self._served[0][0] <= now - self.seconds:
            self._used -= self._served.popleft()[1]
        if self._used + amount > self.rate * self.seconds:
            return self._served[0][0] + self.seconds - now
        self._served.append((now, amount))
        self._used += amount
        return 0

    def state(self, now):
        whole = round(self.rate * self.seconds)
        return whole, max(whole - self._used, 0), self._served[-1][0] + self.seconds - now
