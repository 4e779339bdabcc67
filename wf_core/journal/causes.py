"""Groups failures by their cause, which is their message without its details."""

from __future__ import annotations

import re
from http import HTTPStatus
from typing import Final

_MAX_READ: Final = 200
_PHRASES: Final = "|".join(re.escape(status.phrase) for status in HTTPStatus if status >= 300)
# A number that says what went wrong, such as an HTTP status or an errno.
_CODE: Final = re.compile(
    r"(?<![a-z])(?:HTTP(?:/[\d.]+)?|status|code|errno)\W{0,3}(\d{1,3})\b"
    r"|(?:error|returned|response)\W{0,3}([3-5]\d\d)\b"
    rf"|\b([3-5]\d\d)\W{{1,2}}(?:Client Error|Server Error|message=|{_PHRASES})",
    re.IGNORECASE,
)
_QUOTED: Final = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*")""")
# A word with a digit, and a host, a path, a URL or an address.
_DETAIL: Final = re.compile(r"\d|\w[.@]\w|[/\\]\w")
# The engine names a field of a value so. Another field is another cause.
_FIELD: Final = re.compile(r"(?:row|payload|result|input|output|state)\.")


def cause_key(node_id: str, error_type: str, message: str) -> str:
    message = message[:_MAX_READ]
    codes = [found[1] or found[2] or found[3] for found in _CODE.finditer(message)]
    words = map(_without_detail, _QUOTED.sub("…", message).split())
    return " ".join([node_id, error_type, *words, *codes])


def _without_detail(word: str) -> str:
    if _FIELD.match(word):
        return re.sub(r"\d+", "…", word)
    return "…" if _DETAIL.search(word) else word
