"""Every name that this provider takes from outside Airflow's public interface.

Each is imported on first use, so a worker never loads the server's half. A test imports them all,
and fails when Airflow moves one.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from wf_core import lazy_exports

HOMES = {
    "airflow.api_fastapi.app": "get_auth_manager",
    "airflow.api_fastapi.auth.managers.models.base_user": "BaseUser",
    "airflow.api_fastapi.auth.managers.models.resource_details": "DagAccessEntity DagDetails",
    "airflow.api_fastapi.common.dagbag": "resolve_run_on_latest_version",
    "airflow.api_fastapi.core_api.security": "get_user requires_access_dag",
    "airflow.cli.cli_config": "ActionCommand Arg GroupCommand lazy_load_command",
    "airflow.models.dag": "DagModel",
    "airflow.models.dagbag": "DBDagBag",
    "airflow.models.dagrun": "DagRun",
    "airflow.models.log": "Log",
    "airflow.models.pool": "Pool",
    "airflow.models.serialized_dag": "SerializedDagModel",
    "airflow.models.taskinstance": "TaskInstance clear_task_instances find_relevant_relatives",
    "airflow.models.xcom": "XComModel",
    "airflow.sdk._shared.configuration.exceptions": "AirflowConfigException",
    "airflow.sdk._shared.secrets_masker": "_secrets_masker",
    "airflow.sdk.bases.operator": "get_merged_defaults",
    "airflow.sdk.crypto": "get_fernet",
    "airflow.sdk.definitions._internal.contextmanager": "DagContext TaskGroupContext",
    "airflow.sdk.definitions.asset": "AssetRef",
    "airflow.sdk.definitions.mappedoperator": "MappedOperator OperatorPartial",
    "airflow.sdk.execution_time": "task_runner",
    "airflow.sdk.execution_time.comms": (
        "DeleteTaskStateStore DeleteXCom ErrorResponse GetTaskStateStore GetTaskStates GetXCom "
        "SetTaskStateStore SetXCom UpdateHITLDetail"
    ),
    "airflow.sdk.execution_time.hitl": "upsert_hitl_detail",
    "airflow.sdk.observability": "stats",
    "airflow.state": "TaskScope get_state_backend",
    "airflow.utils.cli": "get_bagged_dag",
    "airflow.utils.session": "create_session",
}

if TYPE_CHECKING:
    from airflow.api_fastapi.app import get_auth_manager as get_auth_manager
    from airflow.api_fastapi.auth.managers.models.base_user import BaseUser as BaseUser
    from airflow.api_fastapi.auth.managers.models.resource_details import (
        DagAccessEntity as DagAccessEntity,
    )
    from airflow.api_fastapi.auth.managers.models.resource_details import DagDetails as DagDetails
    from airflow.api_fastapi.common.dagbag import (
        resolve_run_on_latest_version as resolve_run_on_latest_version,
    )
    from airflow.api_fastapi.core_api.security import get_user as get_user
    from airflow.api_fastapi.core_api.security import requires_access_dag as requires_access_dag
    from airflow.cli.cli_config import ActionCommand as ActionCommand
    from airflow.cli.cli_config import Arg as Arg
    from airflow.cli.cli_config import GroupCommand as GroupCommand
    from airflow.cli.cli_config import lazy_load_command as lazy_load_command
    from airflow.models.dag import DagModel as DagModel
    from airflow.models.dagbag import DBDagBag as DBDagBag
    from airflow.models.dagrun import DagRun as DagRun
    from airflow.models.log import Log as Log
    from airflow.models.pool import Pool as Pool
    from airflow.models.serialized_dag import SerializedDagModel as SerializedDagModel
    from airflow.models.taskinstance import TaskInstance as TaskInstance
    from airflow.models.taskinstance import clear_task_instances as clear_task_instances
    from airflow.models.taskinstance import find_relevant_relatives as find_relevant_relatives
    from airflow.models.xcom import XComModel as XComModel
    from airflow.sdk._shared.configuration.exceptions import (
        AirflowConfigException as AirflowConfigException,
    )
    from airflow.sdk._shared.secrets_masker import _secrets_masker as _secrets_masker
    from airflow.sdk.bases.operator import get_merged_defaults as get_merged_defaults
    from airflow.sdk.crypto import get_fernet as get_fernet
    from airflow.sdk.definitions._internal.contextmanager import DagContext as DagContext
    from airflow.sdk.definitions._internal.contextmanager import (
        TaskGroupContext as TaskGroupContext,
    )
    from airflow.sdk.definitions.asset import AssetRef as AssetRef
    from airflow.sdk.definitions.mappedoperator import MappedOperator as MappedOperator
    from airflow.sdk.definitions.mappedoperator import OperatorPartial as OperatorPartial
    from airflow.sdk.execution_time import task_runner as task_runner
    from airflow.sdk.execution_time.comms import DeleteTaskStateStore as DeleteTaskStateStore
    from airflow.sdk.execution_time.comms import DeleteXCom as DeleteXCom
    from airflow.sdk.execution_time.comms import ErrorResponse as ErrorResponse
    from airflow.sdk.execution_time.comms import GetTaskStates as GetTaskStates
    from airflow.sdk.execution_time.comms import GetTaskStateStore as GetTaskStateStore
    from airflow.sdk.execution_time.comms import GetXCom as GetXCom
    from airflow.sdk.execution_time.comms import SetTaskStateStore as SetTaskStateStore
    from airflow.sdk.execution_time.comms import SetXCom as SetXCom
    from airflow.sdk.execution_time.comms import UpdateHITLDetail as UpdateHITLDetail
    from airflow.sdk.execution_time.hitl import upsert_hitl_detail as upsert_hitl_detail
    from airflow.sdk.observability import stats as stats
    from airflow.state import TaskScope as TaskScope
    from airflow.state import get_state_backend as get_state_backend
    from airflow.utils.cli import get_bagged_dag as get_bagged_dag
    from airflow.utils.session import create_session as create_session
else:
    __getattr__ = lazy_exports(__name__, HOMES)


def retire(partial: OperatorPartial) -> None:
    """Keep Airflow from warning that this partial, which another replaces, was never mapped."""
    partial._expand_called = True
