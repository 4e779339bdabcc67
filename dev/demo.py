"""`make demo`: runs the licence audit on a private Airflow, and at a terminal leaves that up."""

from __future__ import annotations

import fcntl
import json
import shlex
import shutil
import signal
import sys
from collections import Counter

from dev.private_airflow import ROOT, PrivateAirflow
from wf_airflow.state.address import Address

FOLDER = ROOT / ".demo"


def say(text: str = "") -> None:
    print(text, flush=True)


def audit(airflow: PrivateAirflow) -> bool:
    task = Address("licence_audit", airflow.trigger("licence_audit"), "audit")
    link = f"{airflow.url}/{task.tab_path}"
    if airflow.wait_for_run(task.dag_id, task.run_id) != "success":
        say(f"The audit failed. Its log is under {airflow.home / 'logs'}, and at {link}")
        return False
    output = airflow.xcom(task.dag_id, task.run_id, task.task_id)
    verdicts, unclassified = (
        output["verdicts"],
        [record["item"] for record in output["unclassified"]],
    )
    say(f"\nAudited {len(verdicts) + len(unclassified)} packages in one Airflow task.")
    commonest = Counter(verdict["licence"] for verdict in verdicts).most_common(5)
    for licence, count in commonest:
        say(f"  {count:4}  {licence}")
    say(f"  {len(verdicts) - sum(count for _, count in commonest):4}  other licences")
    say(f"  {len(unclassified):4}  not classified: {', '.join(unclassified)}")
    say(f"\nTrace:  {link}\nLogin:  admin / {airflow.password}")
    return True


def demo() -> int:
    home = FOLDER / "airflow"
    shutil.rmtree(home, ignore_errors=True)
    say("Starting a private Airflow. This takes about a minute.")
    with PrivateAirflow(home, ROOT / "dags") as airflow:
        for name, pool in json.loads((ROOT / "dags/pools.json").read_text()).items():
            airflow.api("POST", "pools", {"name": name, **pool})
        succeeded = audit(airflow)
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            say("Stopping Airflow. At a terminal, it stays up for you to look around.")
            return 0 if succeeded else 1
        review = Address("licence_review", airflow.trigger("licence_review"), "review")
        say(f"Review: {airflow.url}/{review.tab_path}")
        say("        The doubtful packages wait there for your verdict.")
        say(f"Shell:  export AIRFLOW_HOME={shlex.quote(str(home))}  # for `airflow wf …`")
        say("\nPress Ctrl-C to stop.")
        try:
            signal.pause()
        except KeyboardInterrupt:
            say("\nStopping Airflow.")
    return 0 if succeeded else 1


def main() -> int:
    for name in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(name, signal.default_int_handler)
    FOLDER.mkdir(exist_ok=True)
    with (FOLDER / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.exit("The demo is running already. Stop that one first, with Ctrl-C.")
        try:
            return demo()
        except KeyboardInterrupt:
            return 130


if __name__ == "__main__":
    sys.exit(main())
