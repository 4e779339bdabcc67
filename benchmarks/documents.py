"""A folder of documents on two nights: its memory, its store, and what the second night repeats."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from benchmarks.rows import Row
from tests.support.http import raw_server

_FILE_BYTES = 1_000_000
_PAGE = 1000


class _Bucket:
    """Answers as S3 does for a listing, a HEAD and a GET. It makes each file up when asked."""

    def __init__(self, count: int) -> None:
        self.versions = dict.fromkeys((f"in/{number:05}.pdf" for number in range(count)), 0)
        self.downloads = 0
        self._filling = os.urandom(_FILE_BYTES)

    def content_of(self, key: str) -> bytes:
        start = f"{key} {self.versions[key]}\n".encode()
        return start + self._filling[len(start) :]

    def respond(self, method: str, path: str, _headers: Any, _sent: bytes) -> Any:
        url = urlsplit(path)
        key, query = url.path.removeprefix("/lake").lstrip("/"), parse_qs(url.query)
        if not key:
            return 200, {}, self._listing(query).encode()
        if key not in self.versions:
            return 404, {}, b""
        headers = {"ETag": self._etag_of(key), "Content-Length": _FILE_BYTES}
        self.downloads += method == "GET"
        return 200, headers, self.content_of(key) if method == "GET" else b""

    def _etag_of(self, key: str) -> str:
        return f'"{key[3:8]}{self.versions[key]}"'

    def _listing(self, query: dict[str, list[str]]) -> str:
        keys = [key for key in self.versions if key.startswith(query.get("prefix", [""])[0])]
        start = int(query.get("continuation-token", ["0"])[0])
        end = start + min(int(query.get("max-keys", [str(_PAGE)])[0]), _PAGE)
        entries = "".join(
            f"<Contents><Key>{key}</Key><Size>{_FILE_BYTES}</Size><ETag>{self._etag_of(key)}</ETag>"
            "</Contents>"
            for key in keys[start:end]
        )
        more = (
            f"<IsTruncated>true</IsTruncated><NextContinuationToken>{end}</NextContinuationToken>"
        )
        count = f"<KeyCount>{len(keys[start:end])}</KeyCount>"
        return f"<ListBucketResult>{count}{entries}{more * (end < len(keys))}</ListBucketResult>"


def documents(scale: float, _rounds: int) -> Iterator[Row]:
    count = int(10_000 * scale)
    bucket, changed = _Bucket(count), count // 100
    with raw_server(bucket.respond) as port, tempfile.TemporaryDirectory() as folder:
        first = _night(port, Path(folder), "first", bucket)
        for key in list(bucket.versions)[::100]:
            bucket.versions[key] += 1
        bucket.downloads = 0
        second = _night(port, Path(folder), "second", bucket)
        stored = sum(path.stat().st_size for path in Path(folder, "first").iterdir()) / 1e6
    work = f"{count:,} files of 1 MB"
    yield Row(f"peak memory, {work}", "MB", first["megabytes"], "limit", 400, "within", 1)
    yield Row(f"the store, {work}", "MB", stored, "the files", count, "within", 0.01)
    for what, number in (("calls", second["calls"]), ("downloads", bucket.downloads)):
        yield Row(f"{what} of the next night", what, number, "changed", changed, "within", 1)
    yield Row(
        "the next night", "s", second["seconds"], "the first", first["seconds"], "within", None
    )


def _night(port: int, folder: Path, name: str, bucket: _Bucket) -> dict[str, Any]:
    options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "test", "secret": "test"}
    program = [sys.executable, "-m", "benchmarks.contenders.from_documents", folder, name]
    env = os.environ | {"FSSPEC_S3": json.dumps(options), "AWS_EC2_METADATA_DISABLED": "true"}
    measures: dict[str, Any] = json.loads(subprocess.check_output(program, env=env))
    if measures["results"] != [f"{key} {version}" for key, version in bucket.versions.items()]:
        raise RuntimeError("The results are wrong.")
    return measures
