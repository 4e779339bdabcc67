"""Audits the licence of every package installed beside Airflow, all in one task."""

from airflow.sdk import DAG, task
from licences import installed_packages, judge, read_licence_files, read_metadata, require_licence

from wf_core import flow

with DAG("licence_audit", doc_md=__doc__):

    @task.workflow(pool="licences", call_budget=8, retries=2)
    def audit():
        with flow.foreach(installed_packages(), max_active=8, key=".", on_error="collect") as each:
            verdict = judge(each.item, read_metadata(each.item), read_licence_files(each.item))
            each.keep(require_licence(verdict))
        return {"verdicts": each.results, "unclassified": each.failures}

    @task
    def report(result: dict) -> None:
        print(f"{len(result['verdicts'])} classified, {len(result['unclassified'])} not")

    report(audit())
