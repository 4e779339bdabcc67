"""What a platform may do to keep secrets out of a stored run."""

from __future__ import annotations

from typing import Any


class Privacy:
    """Does nothing. A platform overrides what it can do."""

    seals = False

    def seal(self, data: bytes) -> bytes:
        """Encrypt what holds real values: the journal, the input and the output."""
        return data

    def unseal(self, data: bytes) -> bytes:
        return data

    def screen(self, encoded: bytes) -> bool:
        """Whether this JSON, which people will be shown, may hold something to mask."""
        return False

    def note(self, encoded: bytes) -> None:
        """Look over JSON that is stored with its real values."""

    def mask(self, value: Any) -> Any:
        return value

    def secrets_met(self) -> list[str]:
        """The secrets that `note` has found, which a later execution must mask as well."""
        return []

    def remember(self, secrets: list[str]) -> None:
        """Take what `secrets_met` gave in an earlier execution."""
