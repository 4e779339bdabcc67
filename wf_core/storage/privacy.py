"""What a platform may do to keep secrets out of a stored run."""

from __future__ import annotations

from typing import Any


class Privacy:
    """Encrypts and masks secrets. This base class does neither, and a platform overrides it."""

    encrypts = False

    def encrypt(self, data: bytes) -> bytes:
        """Encrypt what holds real values: the journal, the input and the output."""
        return data

    def decrypt(self, data: bytes) -> bytes:
        return data

    def may_hold_secret(self, encoded: bytes) -> bool:
        """Whether this JSON, which people will be shown, may hold something to mask."""
        return False

    def scan(self, encoded: bytes) -> None:
        """Look for secrets in JSON that is stored with its real values."""

    def mask(self, value: Any) -> Any:
        return value

    def secrets_in(self, encoded: bytes) -> list[str]:
        """The known secrets that this JSON holds."""
        return []

    def secrets_found(self) -> list[str]:
        """The secrets that `scan` has found, which a later session must mask as well."""
        return []

    def remember(self, secrets: list[str]) -> None:
        """Take what `secrets_found` gave in an earlier session."""
