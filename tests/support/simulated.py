"""An Airflow inside the test's own process, for rules that need no real scheduler.

The database, the task runner, the rules for which task may run, and our routes and commands are
real. This file replaces the scheduler's loop, the triggerer and the login. Tasks run one at a
time, whenever a test waits for something.
"""

import importlib
import io
import logging
import os
import sys
import time
from argparse import ArgumentParser
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path
from subprocess import CompletedProcess
from unittest import mock

import structlog
from airflow import settings
from airflow.api_fastapi.app import create_auth_manager
from airflow.api_fastapi.auth.managers.simple.user import SimpleAuthManagerUser
from airflow.dag_processing.collection import update_dag_parsing_results_in_db
from airflow.models import DagRun, import_all_models
from airflow.models.base import Base
from airflow.models.dagbundle import DagBundleModel
from airflow.models.xcom import XComModel
from airflow.sdk import timezone
from airflow.sdk.api.datamodels import _generated as api
from airflow.sdk.execution_time import comms, task_runner
from airflow.sdk.serde import deserialize
from airflow.serialization.serialized_objects import LazyDeserializedDAG
from airflow.utils.db import add_default_pool_if_not_exists, synchronize_log_template
from airflow.utils.types import DagRunTriggeredByType, DagRunType
from fastapi import FastAPI, Request
from fastapi.testclient import TestClient
from sqlalchemy import event, select

from dev.private_airflow import wait_for
from tests.support import live
from tests.support.supervisor import Supervisor
from wf_airflow import compat
from wf_airflow.cli.definition import get_commands
from wf_airflow.plugin.app import create_app
from wf_airflow.server import database, keeping
from wf_airflow.state.address import Address
from wf_airflow.state.inbox import ANSWER_COUNT_XCOM

ROLES = {"admin": "admin", "editor": "user", "viewer": "viewer"}


class SimulatedAirflow:
    def __init__(self):
        self.home = Path(os.environ["AIRFLOW_HOME"])
        self.logs, self.sent, self.dags, self._triggers = defaultdict(io.StringIO), {}, {}, {}
        sys.path.insert(0, str(live.deploy(self.home)))
        event.listen(settings.engine, "connect", lambda db, _: db.execute("PRAGMA synchronous=OFF"))
        import_all_models()
        Base.metadata.create_all(settings.engine)
        add_default_pool_if_not_exists()
        synchronize_log_template()
        with database.transaction() as session:
            session.add(DagBundleModel(name="dags-folder"))
        create_auth_manager()
        keeping.install()
        plugin, self._app = create_app(), FastAPI()
        plugin.dependency_overrides[compat.get_user] = _user_of
        self._app.mount("/wf", plugin)

    def client(self, user="admin"):
        return TestClient(self._app, headers={"Authorization": f"Bearer {user}"})

    def cli(self, *arguments, check=True):
        command = next(c for c in get_commands()[0].subcommands if c.name == arguments[1])
        parser, printed, fault = ArgumentParser(), io.StringIO(), ""
        for argument in command.args:
            argument.add_to_parser(parser)
        try:
            with mock.patch.dict(os.environ), redirect_stdout(printed):
                command.func(parser.parse_args(arguments[2:]))
        except SystemExit as error:
            fault = str(error)
        assert not (check and fault), fault
        return CompletedProcess(arguments, bool(fault), printed.getvalue(), fault)

    def parse(self, *files):
        """Import DAG files. A DAG is stored in the database when it is first needed."""
        with mock.patch.object(compat.DagContext, "current_autoregister_module_name", __name__):
            for file in files:
                importlib.import_module(file)
        for dag, _ in compat.DagContext.autoregistered_dags:
            first = self.dags.setdefault(dag.dag_id, dag)
            assert first.fileloc == dag.fileloc, f'Two files have a DAG "{dag.dag_id}".'

    def deploy(self, dag):
        """Store a DAG, or a new version of one."""
        self.dags[dag.dag_id], dag.relative_fileloc = dag, Path(dag.fileloc).name
        stored = [LazyDeserializedDAG.from_dag(dag)]
        with database.transaction() as session:
            update_dag_parsing_results_in_db("dags-folder", None, stored, {}, 0, set(), session)

    def wait_for_dag(self, dag_id):
        if compat.DagModel.get_dagmodel(dag_id) is None:
            self.deploy(self.dags[dag_id])

    def trigger(self, dag_id, conf, run_id):
        self.wait_for_dag(dag_id)
        with database.transaction() as session:
            compat.DBDagBag().get_latest_version_of_dag(dag_id, session=session).create_dagrun(
                run_id=run_id,
                conf=conf,
                run_after=timezone.utcnow(),
                start_date=timezone.utcnow(),
                run_type=DagRunType.MANUAL,
                triggered_by=DagRunTriggeredByType.TEST,
                state="running",
                session=session,
            )

    def advance(self, dag_id, run_id):
        """Run each task that can run now, once. Gives the state that the DAG run had."""
        with database.transaction() as session:
            dag_run = session.scalar(select(DagRun).filter_by(dag_id=dag_id, run_id=run_id))
            if dag_run.state in ("success", "failed"):
                return dag_run.state
            dag_run.state = "running"
            dag_run.dag = compat.DBDagBag().get_dag_for_run(dag_run, session=session)
            dag_run.schedule_tis(dag_run.update_state(session=session)[0], session=session)
            session.expire_all()
            instances = dag_run.get_task_instances(session=session)
            due = [_address(ti) for ti in instances if self._is_due(session, ti)]
        for address in due:
            self._run_task(address)
        return None

    def _is_due(self, session, ti):
        if ti.state != "deferred":
            return ti.state == "scheduled"
        trigger = self._triggers[_address(ti)]
        answers = database.XComs(session, _address(ti)).get(ANSWER_COUNT_XCOM) or 0
        if trigger["answers_seen"] is not None and answers > trigger["answers_seen"]:
            return True
        return trigger["wake_at"] is not None and trigger["wake_at"] <= time.time()

    def _run_task(self, address):
        ti, supervisor = self._start(address), Supervisor(address)
        handler, logger = logging.StreamHandler(self.logs[address]), logging.getLogger("wf_airflow")
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        # Each try would be a new process.
        importlib.import_module("probe").control.cache_clear()
        compat._secrets_masker().reset_masker()
        with (
            mock.patch.object(task_runner, "SUPERVISOR_COMMS", supervisor, create=True),
            mock.patch.dict(os.environ),
            mock.patch("signal.signal"),
        ):
            state, _, error = task_runner.run(ti, ti.get_template_context(), structlog.get_logger())
        logger.removeHandler(handler)
        self.logs[address].write(f"{error}\n" if error else "")
        self.sent[address] = supervisor.sent
        with database.transaction() as session:
            stored = database.task_instance(session, address)
            stored.state, stored.end_date = state.value, timezone.utcnow()
            stored.next_method = stored.next_kwargs = None
            if state == "deferred":
                deferral = supervisor.sent[comms.DeferTask]
                stored.next_method, stored.next_kwargs = deferral.next_method, deferral.next_kwargs
                self._triggers[address] = deserialize(deferral.trigger_kwargs)
            elif state == "up_for_retry":
                stored.prepare_db_for_next_try(session)

    def _start(self, address):
        with database.transaction() as session:
            stored = database.task_instance(session, address)
            stored.state = "running"
            if stored.next_method is None:
                XComModel.clear(**address.ids, session=session)
            known = {name: getattr(stored.dag_run, name, None) for name in api.DagRun.model_fields}
            from_server = api.TIRunContext(
                dag_run=api.DagRun(**known | {"consumed_asset_events": []}),
                max_tries=stored.max_tries,
                should_retry=stored.try_number <= stored.max_tries,
                next_method=stored.next_method,
                next_kwargs=stored.next_kwargs,
            )
            names = ("id", "dag_id", "run_id", "task_id", "map_index", "try_number", "max_tries")
            return task_runner.RuntimeTaskInstance.model_construct(
                **{name: getattr(stored, name) for name in names},
                task=self.dags[address.dag_id].get_task(address.task_id),
                _ti_context_from_server=from_server,
                start_date=timezone.utcnow(),
            )


def _address(row):
    """No task group repeats here."""
    return Address(row.dag_id, row.run_id, row.task_id, row.map_index)


def _user_of(request: Request):
    name = request.headers.get("Authorization", "admin").removeprefix("Bearer ")
    return SimpleAuthManagerUser(username=name, role=ROLES[name])


class Run(live.Run):
    """One DAG run of a `SimulatedAirflow`."""

    def address(self, task="run", index=-1):
        return Address(self.dag_id, self.id, task, index)

    def until(self, condition, what):
        """Run tasks until the condition holds."""

        def check():
            found = condition()
            if not found:
                self.airflow.advance(self.dag_id, self.id)
            return found

        try:
            return wait_for(check, what, seconds=20, every=0.001)
        except TimeoutError as error:
            raise AssertionError(self.log("*")[-6000:]) from error

    def wait(self, seconds=None):
        return self.until(lambda: self.airflow.advance(self.dag_id, self.id), "the DAG run to end")

    def instances(self):
        names = ("task_id", "map_index", "state", "try_number")
        with database.transaction() as session:
            return [{name: getattr(ti, name) for name in names} for ti in self._instances(session)]

    def output(self, task="run", key="return_value", index=-1):
        with database.transaction() as session:
            return database.XComs(session, self.address(task, index)).get(key)

    def sent(self, kind, task="run", index=-1):
        """The last request of this kind that the task sent to its supervisor."""
        return self.airflow.sent[self.address(task, index)][kind]

    def log(self, task="run"):
        return "".join(
            log.getvalue()
            for address, log in self.airflow.logs.items()
            if address.run_id == self.id and task in ("*", address.task_id)
        )

    def clear(self, *tasks):
        with database.transaction() as session:
            chosen = [ti for ti in self._instances(session) if not tasks or ti.task_id in tasks]
            compat.clear_task_instances(chosen, session)
        return self

    def mark_failed(self, task="run"):
        with database.transaction() as session:
            database.task_instance(session, self.address(task)).state = "failed"
        assert self.wait() == "failed"
        return self

    def _instances(self, session):
        return session.scalars(select(compat.TaskInstance).filter_by(run_id=self.id)).all()
