"""What a recorded exception keeps of its HTTP response and request, and what stands in for them.

Credentials are masked: in headers, and in a URL's password and query.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, Final, Self
from urllib.parse import urlsplit

from wf_core.values import Json
from wf_core.values.hidden import credentials_in, is_credential, masked

MAX_TEXT: Final = 100_000
_OF_RESPONSE: Final = ("status_code", "status", "reason", "reason_phrase", "text")
_MASK: Final = "***"


def masked_headers(headers: Mapping[Any, Any]) -> dict[str, str]:
    return {
        str(name): _MASK if is_credential(str(name)) else _masked_url(str(value))
        for name, value in headers.items()
    }


def _masked_url(url: str) -> str:
    text = url[:MAX_TEXT].encode(errors="replace").decode()
    return masked(text, credentials_in(text))


def store_request(request: Any) -> Json:
    return {"url": _masked_url(str(request.url)), "method": str(getattr(request, "method", ""))}


def store_response(response: Any) -> Json:
    """Each part is kept if it can be read. A property may raise, as that of an unread body does."""
    kept: Json = {}
    for name in _OF_RESPONSE:
        with suppress(Exception):
            value = getattr(response, name)
            if isinstance(value, str):
                kept[name] = value[:MAX_TEXT].encode(errors="replace").decode()
            elif isinstance(value, int | None):
                kept[name] = value and int(value)
    with suppress(Exception):
        kept["headers"] = masked_headers(response.headers)
    with suppress(Exception):
        kept["url"] = _masked_url(str(response.url))
    with suppress(Exception):
        kept["request"] = store_request(response.request)
    return kept


class Headers(dict[str, str]):
    """Finds a name in any letter case, as the clients' own classes do."""

    def _spelling(self, name: object) -> Any:
        return next((own for own in self if own.lower() == str(name).lower()), name)

    def __getitem__(self, name: str) -> str:
        return super().__getitem__(self._spelling(name))

    def __contains__(self, name: object) -> bool:
        return super().__contains__(self._spelling(name))

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(self._spelling(name), default)


class Url(str):
    """Text, with the parts that the URLs of httpx and aiohttp have."""

    @property
    def host(self) -> str | None:
        return urlsplit(self).hostname

    @property
    def path(self) -> str:
        return urlsplit(self).path


class _Stored(SimpleNamespace):
    @classmethod
    def of(cls, kept: Json) -> Self:
        makers: Json = {"headers": Headers, "url": Url, "request": StoredRequest.of}
        return cls(**{k: makers[k](v) if k in makers else v for k, v in kept.items()})

    def __getattr__(self, name: str) -> Any:
        what = type(self).__name__.removeprefix("Stored").lower()
        raise AttributeError(
            f"the {what} of a recorded failure has only {', '.join(vars(self))}. "
            f"Read its {name} inside the handler."
        )


class StoredRequest(_Stored):
    """Stands in for the HTTP request of a recorded failure."""


class StoredResponse(_Stored):
    """Stands in for the HTTP response of a recorded failure."""

    def json(self) -> Any:
        return json.loads(self.text)
