"""The contract that every `RunStore` must meet, and stores that misbehave on purpose."""

import time


def check_store_contract(store):
    everything = bytes(range(256)) * 1200
    assert store.read("absent") is None
    store.delete("absent")
    for name in ("plain-0", "a%3Ab/c.d=1/head-0"):
        for data in (everything, b"", b'{"__classname__": "\0"}'):
            store.write(name, data)
            assert store.read(name) == data
    store.delete("plain-0")
    assert store.read("plain-0") is None
    assert store.read("a%3Ab/c.d=1/head-0") is not None
    store.delete("a%3Ab/c.d=1/head-0")


class MemoryStore:
    def __init__(self, blobs=None):
        self.blobs = {} if blobs is None else blobs
        self.writes = self.bytes_written = 0

    def read(self, name):
        return self.blobs.get(name)

    def write(self, name, data):
        self.writes += 1
        self.bytes_written += len(data)
        self.blobs[name] = data

    def delete(self, name):
        self.blobs.pop(name, None)


class FaultyStore(MemoryStore):
    """Spoils one write. `at_crash` is what a process killed at that moment would have left."""

    def __init__(self, fault, position, calls):
        super().__init__()
        self.fault, self.position, self.at_crash = fault, position, None
        self.calls, self.calls_at_crash = calls, 0

    def write(self, name, data):
        if self.writes == self.position and self.at_crash is None:
            if self.fault == "tears":
                self.blobs[name] = data[: self.position * 37 % len(data)]
            self.at_crash, self.calls_at_crash = dict(self.blobs), len(self.calls)
            if self.fault != "stalls":
                raise OSError(f"the store {self.fault}")
            time.sleep(0.15)
        super().write(name, data)
