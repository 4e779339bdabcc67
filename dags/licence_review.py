"""Each doubtful package waits for a person's verdict, while the others go on."""

from datetime import timedelta

from airflow.sdk import DAG, task
from licences import installed_packages, judge, read_licence_files, read_metadata
from pydantic import BaseModel, Field

from wf_core import Answer, flow


class Reason(BaseModel):
    note: str = Field(default="", description="Why, for the record")


with DAG("licence_review", doc_md=__doc__):

    @task.workflow(
        pool="licences",
        call_budget=8,
        retries=2,
        answer_timeout=timedelta(days=7),
        default_answer=Answer("reject", {"note": "Nobody answered within a week."}),
    )
    def review():
        with flow.foreach(installed_packages(), max_active=8, key=".") as each:
            verdict = judge(each.item, read_metadata(each.item), read_licence_files(each.item))
            with flow.when(verdict.doubt != None):  # noqa: E711 - `is not` cannot build a condition
                shown = {"package": each.item, "licence": verdict.licence, "doubt": verdict.doubt}
                reply = flow.ask("licence", shown, answer=Reason, outcomes=["accept", "reject"])
                each.keep(
                    {
                        **shown,
                        "decision": reply.outcome,
                        "by": reply.answered_by,
                        "reason": reply.payload,
                    }
                )
        return {"decisions": each.results}

    review()
