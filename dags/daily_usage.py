"""Each night, fetches the usage of every hour of the day before, as that day runs in Paris.

When the clocks change, a day has 23 or 25 hours. `airflow backfill create` fills in past days.
"""

from datetime import timedelta

import pendulum
from airflow.sdk import DAG, CronDataIntervalTimetable, task

import wf_core as wf

ZONE = "Europe/Paris"


def hours_between(start: pendulum.DateTime, end: pendulum.DateTime) -> list[pendulum.DateTime]:
    count = (end - start).in_hours()
    return [start.add(hours=number).in_timezone(ZONE) for number in range(count)]


@wf.node(retry=3, timeout_seconds=30)
async def usage_in(hour: pendulum.DateTime) -> dict[str, str | int]:
    """Put the call to your own service here. This one counts a unit for each hour."""
    return {"hour": hour.format("HH:mm zz"), "units": 1}


with DAG(
    "daily_usage",
    doc_md=__doc__,
    schedule=CronDataIntervalTimetable("0 0 * * *", timezone=ZONE),
    start_date=pendulum.datetime(2026, 1, 1, tz=ZONE),
    catchup=False,
):

    @task.workflow(call_budget=8, retries=2, retry_delay=timedelta(minutes=1))
    async def usage(start: pendulum.DateTime, end: pendulum.DateTime):
        done = await wf.foreach(hours_between(start, end), usage_in, max_active=8, key=".")
        return {"hours": done.results}

    usage("{{ data_interval_start }}", "{{ data_interval_end }}")
