"""DAGs for the pages and routes of Airflow's UI."""

from airflow.sdk import DAG, Connection, task
from probe import FILES, HOME, fan_out, operator, reviewed, single

from tests.support.documents import call, document, echo, loop


def leak(payload, _ctx):
    password = Connection.get("vault").password
    if payload["value"] == "fails":
        sent = {"api_key": "sk-in-an-error"}
        raise ValueError(f"{password} was refused, and so was {sent}")
    deep = {"url": f"db://user:{password}@host", "api_key": "sk-in-a-field"}
    for _ in range(10):
        deep = {"inner": deep}
    return {"value": deep}


def verify(payload, ctx):
    """Runs on the second try, in a process that has fetched no connection."""
    if ctx.platform["ti"].try_number == 1:
        raise OSError("the first try fails")
    (HOME / "verified").write_text(str(payload))


with DAG("secrets"):
    each = loop("each", [call("leak", to="state.seen")], active=2, on_error="collect")
    workflow = document(each, call("verify", read="state.seen"), output_schema={})
    operator(
        workflow,
        handlers=[leak, verify],
        workflow_input={"items": ["works", "fails"]},
        retries=1,
        store=FILES,
    )

at_most_three = {"action": "skip", "max_failures": 3}
keyed = single(
    "keyed",
    document(loop("each", [call("=1+1", "work")], active=4, key=".", on_error=at_most_three)),
)

backed = single("backed", reviewed())

with DAG("untrusted"):
    operator(fan_out(), handlers={"work": echo}, store=f"{FILES}-elsewhere")

    @task
    def ordinary():
        pass

    ordinary()
