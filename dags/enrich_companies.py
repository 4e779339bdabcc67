"""Enriches records from a paid HTTP API, which the Connection `company_api` points at.

The API takes `POST /enrich` with `{"domain"}`, and gives `{"name", "employees", "cost"}`.
"""

from datetime import timedelta

import httpx
from airflow.sdk import DAG, Connection, Param, task
from pydantic import BaseModel

import wf_core as wf

COMPANY_API = wf.RateLimit("company_api", requests=1200, per=60)


class Company(BaseModel):
    domain: str
    name: str
    employees: int


def open_client() -> httpx.AsyncClient:
    connection = Connection.get("company_api")
    port = f":{connection.port}" if connection.port else ""
    return httpx.AsyncClient(
        base_url=f"{connection.schema or 'https'}://{connection.host}{port}",
        headers={"Authorization": f"Bearer {connection.password}"},
        timeout=None,  # The handler has its own.
    )


@wf.node(retry=3, timeout_seconds=30, cache=timedelta(days=30), limit=COMPANY_API)
async def look_up(domain: str) -> Company:
    ctx = wf.context()
    headers = {"Idempotency-Key": ctx.idempotency_key}
    response = await ctx.resources["api"].post("/enrich", json={"domain": domain}, headers=headers)
    # All items share this key. The engine knows what to do about a 429, a 400 and the rest.
    if response.status_code in (401, 403):
        raise wf.StopRun("the API refuses the key in the connection company_api")
    found = response.raise_for_status().json()
    ctx.charge(found["cost"])
    return Company(domain=domain, name=found["name"], employees=found["employees"])


with DAG(
    "enrich_companies", doc_md=__doc__, params={"domains": Param(["example.com"], type="array")}
) as dag:

    @task.workflow(
        pool="company_api",
        call_budget=8,
        resources={"api": open_client},
        max_cost=5.0,
        retries=2,
    )
    async def enrich(domains: list[str]):
        done = await wf.foreach(domains, look_up, max_active=32, key=".", on_error="collect")
        return {"companies": done.results, "failures": done.failures}

    @task
    def domains(params: dict) -> list[str]:
        return params["domains"]

    enrich(domains())
