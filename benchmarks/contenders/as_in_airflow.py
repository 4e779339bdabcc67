"""wf_core with the encryption and the masking that a task has."""

from __future__ import annotations

import os
from dataclasses import replace

from cryptography.fernet import Fernet

from benchmarks.contenders.ours import three_calls_workflow
from benchmarks.work import Measure, Trial, text_of
from wf_core.runtime.api import Invocation
from wf_core.storage.privacy import Privacy
from wf_core.values import decode, encode

_PROSE = 'The service said: "send the token to the proxy", with limit=10 and an API key. '


def _privacy(trial: Trial) -> Privacy:
    """It knows ten secrets."""
    os.environ["AIRFLOW_HOME"] = f"{trial.folder}-airflow"
    os.environ.setdefault("AIRFLOW__CORE__FERNET_KEY", Fernet.generate_key().decode())
    import airflow  # noqa: F401 - it gives the masker its sensitive names
    from airflow.sdk.log import mask_secret

    from wf_airflow.worker.privacy import AirflowPrivacy

    for number in range(10):
        mask_secret(text_of(number, 30))
    return AirflowPrivacy()


async def three_calls(trial: Trial) -> Measure:
    made, privacy = three_calls_workflow(trial), _privacy(trial)
    with trial:
        given, options = {"numbers": trial.numbers}, {"store": trial.folder}
        invocation = Invocation.to_execute(made, given, (), options)
        invocation.stores = replace(invocation.stores, privacy=privacy)
        run = await invocation.run_async(raising=True)
    return trial.measure(run.output["results"])


async def masking(trial: Trial) -> Measure:
    """Texts of 5 KB, each with sensitive words all through it, a known secret and a password."""
    privacy, prose = _privacy(trial), (_PROSE + "Nothing in this sentence matters. " * 10) * 12
    line = encode({"text": f"{prose}{text_of(3, 30)} password=hunter22"})
    with trial:
        masked = [
            encode(privacy.mask(decode(line)))
            for _ in trial.numbers
            if privacy.may_hold_secret(line)
        ]
    right = masked.count(encode({"text": f"{prose}*** password=***"}))
    return replace(trial.measure(right), data_bytes=len(line) * trial.size)
