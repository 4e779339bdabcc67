"""Encrypts with Airflow's Fernet key."""

from __future__ import annotations

from base64 import urlsafe_b64decode, urlsafe_b64encode

from airflow.sdk.exceptions import AirflowException
from cryptography.fernet import InvalidToken

from wf_airflow import compat
from wf_core.platform import Privacy, StoreError


class Encryption(Privacy):
    def __init__(self) -> None:
        try:
            self._fernet = compat.get_fernet()
        except (AirflowException, compat.AirflowConfigException):
            raise StoreError(
                "[core] fernet_key is not set on this worker, or is not a Fernet key, so the run "
                "cannot be encrypted. Set it to the key that Airflow's other components have."
            ) from None
        self.encrypts = self._fernet.is_encrypted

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
