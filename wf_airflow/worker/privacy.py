"""Keeps secrets out of what people see of a run, and encrypts the rest with Airflow's key."""

from __future__ import annotations

import logging
import threading
from typing import Any, Final

from airflow.sdk.log import mask_secret

from wf_airflow.state.encryption import Encryption
from wf_airflow.state.masking import Masker
from wf_airflow.state.supervisor import SDK_LOCK
from wf_core.platform import decode

log = logging.getLogger(__name__)

# The values of sensitive fields are masked wherever else they turn up. There may be one in every
# item, so only so many are followed.
_MAX_LEARNED: Final = 100


class AirflowPrivacy(Encryption):
    """Encrypts with Airflow's Fernet key, and masks the secrets that Airflow knows.

    Airflow forgets its secrets with its process, so those that the run holds are stored with it.
    """

    def __init__(self) -> None:
        super().__init__()
        if not self.encrypts:
            log.warning(
                "[core] fernet_key is empty, so this run's input, results and answers are stored "
                "unencrypted. Anyone who can read its store can read them."
            )
        self._masker = Masker()
        self.secret_words = self._masker.sensitive_names
        self._lock = threading.RLock()
        self._learned: set[str] = set()
        self._found: set[str] = set()

    def may_hold_secret(self, encoded: bytes) -> bool:
        if self._masker.may_name_field(encoded):
            self._learn_from(encoded)
            return True
        return bool(self.secrets_in(encoded))

    def scan(self, encoded: bytes) -> None:
        self._learn_from(encoded)
        with self._lock:
            self._found.update(self.secrets_in(encoded))

    def secrets_found(self) -> list[str]:
        with self._lock:
            return sorted(self._found)

    def remember(self, secrets: list[str]) -> None:
        for secret in set(secrets) - self._found:
            with self._lock:
                self._found.add(secret)
            with SDK_LOCK:
                mask_secret(secret)

    def mask(self, value: Any) -> Any:
        return self._masker.mask(value)

    def secrets_in(self, encoded: bytes) -> list[str]:
        return self._masker.secrets_in(encoded)

    def _learn_from(self, encoded: bytes) -> None:
        """Remember the values of sensitive fields, so that they are masked elsewhere too."""
        if len(self._learned) >= _MAX_LEARNED:
            return
        with self._lock:
            for value in self._masker.sensitive_values_in(encoded):
                secret = decode(b'"%b"' % value)
                if secret not in self._learned and len(self._learned) < _MAX_LEARNED:
                    self._learned.add(secret)
                    with SDK_LOCK:
                        mask_secret(secret)
