"""Opens the URLs of `wf.read` and `into=` as `ObjectStoragePath` does, with Connections."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from airflow.sdk import ObjectStoragePath

from wf_core.platform import FileError, open_url, url_opener, without_password


@contextmanager
def urls_with_connections() -> Iterator[None]:
    token = url_opener.set(_open_url)
    try:
        yield
    finally:
        url_opener.reset(token)


def _open_url(url: str) -> tuple[Any, str]:
    scheme, _, rest = url.partition("://")
    if not rest or scheme in ("file", "http", "https"):
        return open_url(url)
    # The path is kept out of Airflow's parser, which would take a glob's "?" for a query.
    host, slash, path = rest.partition("/")
    try:
        root = ObjectStoragePath(f"{scheme}://{host}/")
        return root.fs, root.path.rstrip("/") + slash + path
    except (ValueError, ImportError) as error:
        raise FileError(
            f"{without_password(url)} cannot be opened: {error}. Install the Airflow provider for "
            "its scheme, and check the Connection before its @."
        ) from None
