"""The HTTP response in a client's exception, whichever client has raised it.

| client | status | headers | body |
| --- | --- | --- | --- |
| openai, anthropic, Gemini's interactions | `status_code` | `response.headers` | `body` |
| google-genai | `code` | `response.headers` | `details` |
| httpx, requests | `response.status_code` | `response.headers` | `response.json()` |
| aiohttp | `status` | `headers` | none |
| botocore | `response["ResponseMetadata"]` | the same | `response["Error"]` |
| pydantic-ai | `status_code` | `headers` | `body` |
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Final

from wf_core.errors import RetryAfter

_MODEL_CLIENTS: Final = frozenset({"openai", "anthropic", "google", "pydantic_ai"})
_CLIENTS: Final = _MODEL_CLIENTS | {"httpx", "requests", "aiohttp", "botocore"}
_BEDROCK_OPERATIONS: Final = ("Converse", "InvokeModel")
# The fields of an error's body that hold a code for machines.
_CODE_FIELDS: Final = frozenset({"code", "Code", "type", "status", "reason", "error_code"})
_MAX_FIELDS: Final = 200
_DURATION: Final = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h)")
_SECONDS_IN: Final = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0}
# The names of the headers that describe a limit, such as `x-ratelimit-remaining-tokens`.
_LIMIT_HEADERS: Final = ("x-ratelimit-{what}-{of}", "anthropic-ratelimit-{of}-{what}")


def class_names(error: BaseException) -> set[str]:
    """Its class and their bases, such as `httpx.ConnectError`. A package's modules are left out."""
    packages = ((cls.__module__.partition(".")[0], cls.__name__) for cls in type(error).__mro__)
    return {f"{'httpx' if package == 'httpx2' else package}.{name}" for package, name in packages}


@dataclass(frozen=True)
class Response:
    """What a service has answered. An error inside a stream may have no `status`."""

    status: int | None
    # Their names are in lower case.
    headers: dict[str, str]
    # Each text in the body, after the name of its field.
    texts: list[tuple[str, str]]
    is_from_model: bool

    @property
    def codes(self) -> set[str]:
        return {text for name, text in self.texts if name in _CODE_FIELDS}

    def says(self, words: re.Pattern[str]) -> bool:
        return any(words.search(text) for _, text in self.texts)

    def wait(self) -> float | None:
        """The seconds that it asks the caller to wait, if it says."""
        asked = [
            f"{self.headers['retry-after-ms']}ms" if "retry-after-ms" in self.headers else None,
            self.headers.get("retry-after"),
            *(text for name, text in self.texts if name == "retryDelay"),
        ]
        return next((wait for wait in map(_seconds_in, asked) if wait is not None), None)

    def refill_rate(self, of: str) -> float | None:
        """How many "requests" or "tokens" a second the headers allow at most, if they say.

        The headers do not name the limit's period. They say how much is used, and when all of that
        is free again.
        """
        for name in _LIMIT_HEADERS:
            limit, left, reset = (
                self.headers.get(name.format(what=what, of=of))
                for what in ("limit", "remaining", "reset")
            )
            seconds = _seconds_in(reset)
            if limit and left and limit.isdecimal() and left.isdecimal() and seconds:
                used = float(limit) - float(left)
                # A limit with room left, such as a daily one, is not why the request was refused.
                return used / seconds if used >= 0.9 * float(limit) > 0 else None
        return None


def response_in(error: BaseException) -> Response | None:
    """None unless a client that we know has raised it."""
    packages = {name.partition(".")[0] for name in class_names(error)} & _CLIENTS
    if not packages:
        return None
    response, is_from_model = _attribute(error, "response"), bool(packages & _MODEL_CLIENTS)
    if isinstance(response, dict):
        about = response.get("ResponseMetadata") or {}
        statuses, headers = [about.get("HTTPStatusCode")], about.get("HTTPHeaders")
        body = response.get("Error")
        is_from_model = str(_attribute(error, "operation_name")).startswith(_BEDROCK_OPERATIONS)
    else:
        statuses = [_attribute(error, name) for name in ("status_code", "status")]
        statuses += [_attribute(error, "code")] if "google" in packages else []
        statuses.append(_attribute(response, "status_code"))
        headers = _attribute(response, "headers") or _attribute(error, "headers")
        body = _attribute(error, "body") or _attribute(error, "details") or _json_of(response)
    status = next((int(each) for each in statuses if isinstance(each, int) and each >= 400), None)
    pairs = headers.items() if isinstance(headers, Mapping) else ()
    named = {str(name).lower(): str(value) for name, value in pairs}
    return Response(status, named, list(_texts_in(body)), is_from_model)


def _attribute(holder: object, name: str) -> Any:
    with suppress(Exception):  # A property may raise, as that of a body which was not read does.
        return getattr(holder, name)
    return None


def _json_of(response: Any) -> object:
    """Only a body that has been read already. Reading one now could block."""
    if not isinstance(_attribute(response, "_content"), bytes):
        return None
    with suppress(ValueError, RecursionError):
        return response.json()
    return None


def _texts_in(body: object) -> Iterator[tuple[str, str]]:
    pending = [("message", body)]
    for name, value in pending:
        if isinstance(value, str):
            yield name, value
        elif isinstance(value, dict) and len(pending) < _MAX_FIELDS:
            pending += value.items()
        elif isinstance(value, list) and len(pending) < _MAX_FIELDS:
            pending += ((name, member) for member in value)


def _seconds_in(text: str | None) -> float | None:
    """Reads `2`, `1m30s`, `20ms`, and a date as HTTP or RFC 3339 writes it."""
    if not text:
        return None
    with suppress(ValueError):
        if not _DURATION.sub("", text):
            parts = _DURATION.findall(text)
            return RetryAfter(
                sum(float(count) * _SECONDS_IN[unit] for count, unit in parts)
            ).seconds
        return RetryAfter(datetime.fromisoformat(text) if text[4:5] == "-" else text).seconds
    return None
