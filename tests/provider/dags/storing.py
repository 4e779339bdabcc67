"""DAGs that put the same Airflow tasks on every store."""

import datetime
import warnings

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task
from probe import FILES, OwnStore, fan_out, note, operator, single

from tests.support.documents import call, document
from tests.support.stores import check_store_contract
from wf_airflow.state.address import Address
from wf_airflow.state.location import Folder, url_store
from wf_airflow.state.supervisor import OwnState, XComs
from wf_airflow.state.text import TextStore

S3 = "s3://moto@runs/prefix"


def each_store():
    holder = {"store": "xcom", "xcom_holder": EmptyOperator(task_id="holder")}
    named = {"task_state": "task_state", "file": FILES, "s3": S3, "own": OwnStore()}
    return {"xcom": holder} | {name: {"store": store} for name, store in named.items()}


def odd(_payload, ctx):
    note(ctx.platform, step="odd")
    return {"value": {"at": datetime.datetime(2030, 1, 2), "__classname__": ("a\0b", 2**70)}}


def look(payload, ctx):
    note(ctx.platform, step="look", value=payload["value"])
    if ctx.platform["ti"].try_number == 1:
        raise OSError("the first try fails")


ODD = [call("odd", to="state.odd", read=None), call("look", read="state.odd")]

with DAG("stores"):

    @task
    def contract(ti):
        address = Address.of(ti)
        for store in (
            TextStore(OwnState(ti.id)),
            TextStore(XComs(address)),
            url_store(f"{FILES}/contract"),
            url_store(f"{S3}/contract"),
            Folder(OwnStore(), address.folder),
        ):
            check_store_contract(store)

    contract()
    for name, options in each_store().items():
        workflow = document(*ODD, state={"odd": {}}, output_schema={})
        operator(workflow, name, handlers=[odd, look], retries=1, retention=1, **options)

uncarried = single("uncarried", document(ODD[0], state={"odd": {}}), handlers=[odd])

with warnings.catch_warnings(action="ignore"):
    wiped = single("wiped", fan_out(1), store="xcom", retries=1)

fenced = single("fenced", fan_out(), store=FILES)

with DAG("expiring"):
    for name, options in each_store().items():
        if name not in ("s3", "own"):
            operator(fan_out(), name, retention=0.001, **options)
