"""Audits the licence of every package installed beside Airflow, all in one task."""

from airflow.sdk import DAG, task
from licences import Verdict, installed_packages, verdict_on

import wf_core as wf


async def classify(package: str) -> Verdict:
    verdict = await verdict_on(package)
    if verdict.licence is None:
        raise LookupError(f"'{package}' names no licence in its metadata or its files")
    return verdict


with DAG("licence_audit", doc_md=__doc__):

    @task.workflow(pool="licences", call_budget=8, retries=2)
    async def audit():
        packages = await wf.call(installed_packages)
        done = await wf.foreach(packages, classify, max_active=8, key=".", on_error="collect")
        return {"verdicts": done.results, "unclassified": done.failures}

    @task
    def report(result: dict) -> None:
        print(f"{len(result['verdicts'])} classified, {len(result['unclassified'])} not")

    report(audit())
