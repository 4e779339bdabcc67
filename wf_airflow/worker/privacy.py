"""Keeps secrets out of what people see of a run, and encrypts the rest with Airflow's key."""

from __future__ import annotations

import logging
import re
import threading
from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import Any, Final

from airflow.sdk.exceptions import AirflowException
from airflow.sdk.log import mask_secret
from cryptography.fernet import InvalidToken

from wf_airflow import compat
from wf_airflow.state.supervisor import SDK_LOCK
from wf_core.platform import Privacy, StoreError, decode, encode

log = logging.getLogger(__name__)

MASK: Final = "***"
# The values of sensitive fields are masked wherever else they turn up. There may be one in every
# item, and a short one may be an ordinary word, so only so many are followed, and only long ones.
_MAX_LEARNED: Final = 100
_MIN_LEARNED_LENGTH: Final = 8


class AirflowPrivacy(Privacy):
    """Encrypts with Airflow's Fernet key, and masks the secrets that Airflow knows.

    Airflow's own masker stops five levels deep, and forgets its secrets with its process.
    """

    def __init__(self) -> None:
        try:
            self._fernet = compat.get_fernet()
        except (AirflowException, compat.AirflowConfigException):
            raise StoreError(
                "[core] fernet_key is not set on this worker, or is not a Fernet key, so the run "
                "cannot be encrypted. Set it to the key that Airflow's other components have."
            ) from None
        self.encrypts = self._fernet.is_encrypted
        if not self.encrypts:
            log.warning(
                "[core] fernet_key is empty, so this run's input, results and answers are stored "
                "unencrypted. Anyone who can read its store can read them."
            )
        self._masker: Any = compat._secrets_masker()
        names = self._masker.sensitive_variables_fields
        names = list(names) if self._masker.hide_sensitive_var_conn_fields else []
        self._words = {max(name.split("_"), key=len).encode() for name in names}
        sensitive = "|".join(re.escape(name).replace("_", r"[\W_]") for name in names) or "(?!)"
        self._in_json = re.compile(
            rf'(?:{sensitive})[\w-]{{0,40}}":"((?:[^"\\]|\\.){{{_MIN_LEARNED_LENGTH},200}})"'.encode(),
            re.IGNORECASE,
        )
        self._in_text = re.compile(
            rf"""((?:{sensitive})[\w-]{{0,40}}(?:['"]\s*:\s*|=))("[^"]*"|'[^']*'|[^\s,&;)}}'"]+)""",
            re.IGNORECASE,
        )
        self._lock = threading.RLock()
        self._learned: set[str] = set()
        self._found: set[str] = set()

    def encrypt(self, data: bytes) -> bytes:
        return urlsafe_b64decode(self._fernet.encrypt(data))

    def decrypt(self, data: bytes) -> bytes:
        try:
            return self._fernet.decrypt(urlsafe_b64encode(data))
        except InvalidToken:
            raise StoreError(
                "The run's journal was encrypted with another Fernet key. Add the old key to "
                "[core] fernet_key, after a comma, or start the run over."
            ) from None

    def may_hold_secret(self, encoded: bytes) -> bool:
        return self._learn_from(encoded) | bool(self.secrets_in(encoded))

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

    def mask(self, value: Any, *, sensitive: bool = False) -> Any:
        if isinstance(value, dict):
            hides = self._masker.should_hide_value_for_key
            return {
                self._mask_text(name): self.mask(member, sensitive=sensitive or hides(name))
                for name, member in value.items()
            }
        if isinstance(value, list):
            return [self.mask(member, sensitive=sensitive) for member in value]
        if isinstance(value, str):
            return MASK if sensitive else self._mask_text(value)
        return value

    def _mask_text(self, text: str) -> str:
        replacer = self._masker.replacer
        if replacer:
            text = replacer.sub(MASK, text)
        return self._in_text.sub(rf"\1{MASK}", text)

    def secrets_in(self, encoded: bytes) -> list[str]:
        patterns = self._masker.patterns.copy()
        secrets = (re.sub(r"\\(.)", r"\1", pattern, flags=re.DOTALL) for pattern in patterns)
        return [secret for secret in secrets if encode(secret)[1:-1] in encoded]

    def _learn_from(self, encoded: bytes) -> bool:
        """Remember the values of sensitive fields, so that they are masked elsewhere too.

        Says whether the JSON may name a sensitive field at all.
        """
        lowered = encoded.lower()
        if not any(word in lowered for word in self._words):
            return False
        with self._lock:
            for match in self._in_json.finditer(
                encoded if len(self._learned) < _MAX_LEARNED else b""
            ):
                secret = decode(b'"%b"' % match[1])
                if secret not in self._learned and len(self._learned) < _MAX_LEARNED:
                    self._learned.add(secret)
                    with SDK_LOCK:
                        mask_secret(secret)
        return True
