"""Answers the requests of one try of a task, as its supervisor and Airflow's API would."""

import json
import threading

from airflow.models.xcom import XComModel
from airflow.sdk.exceptions import ErrorType
from airflow.sdk.execution_time import comms

from tests.support.live import IS_3_4
from wf_airflow.server import database
from wf_airflow.state.address import Address

VARIABLES = {}


class Supervisor:
    """`sent` has the last request of each kind that needs no reply."""

    def __init__(self, address):
        self.address, self.sent, self._lock = address, {}, threading.Lock()

    def send(self, msg):
        with self._lock, database.transaction() as session:
            return self._reply(session, msg)

    def _reply(self, session, msg):
        state = database.state_of(session, self.address).values
        match msg:
            case comms.GetTaskStateStore():
                value = state.get(msg.key)
                if value is None:
                    return comms.ErrorResponse(error=ErrorType.TASK_STORE_NOT_FOUND)
                return comms.TaskStateStoreResult(value=value)
            case comms.SetTaskStateStore():
                state.set(msg.key, msg.value)
            case comms.DeleteTaskStateStore():
                state.delete(msg.key)
            case comms.GetXCom():
                found = _xcoms(session, msg, map_indexes=Address.of(msg).map_index)
                return comms.XComResult(key=msg.key, value=found[0] if found else None)
            case comms.GetXComCount():
                return comms.XComCountResponse(len=len(_xcoms(session, msg)))
            case comms.GetXComSequenceItem():
                return comms.XComSequenceIndexResult(root=_xcoms(session, msg)[msg.offset])
            case comms.GetXComSequenceSlice():
                return comms.XComSequenceSliceResult(root=_xcoms(session, msg))
            case comms.SetXCom():
                _set_xcom(session, msg)
            case comms.DeleteXCom():
                database.XComs(session, Address.of(msg)).delete(msg.key)
            case comms.GetTaskStates():
                asked = Address(msg.dag_id, msg.run_ids[0], msg.task_ids[0], msg.map_index)
                states = {asked.task_id: database.task_state(session, asked)}
                return comms.TaskStatesResult(task_states={asked.run_id: states})
            case comms.PutVariable():
                VARIABLES[msg.key] = msg.value
            case comms.GetVariable() if msg.key in VARIABLES:
                return comms.VariableResult(key=msg.key, value=VARIABLES[msg.key])
            case comms.ValidateInletsAndOutlets():
                return comms.InactiveAssetsResult(inactive_assets=[])
            case comms.GetTaskRescheduleStartDate():
                return comms.TaskRescheduleStartDate(start_date=None)
            case _:
                self.sent[type(msg)] = msg
        return None


def _xcoms(session, msg, **index):
    """The values of the current tries, by map index."""
    ids = {"dag_ids": msg.dag_id, "run_id": msg.run_id, "task_ids": msg.task_id, "key": msg.key}
    found = session.scalars(XComModel.get_many(**ids, **index))
    return [xcom.value for xcom in sorted(found, key=lambda xcom: xcom.map_index)]


def _set_xcom(session, msg):
    owner, value = Address.of(msg), json.loads(json.dumps(msg.value))
    length = {"mapped_length": msg.mapped_length} if IS_3_4 else {}
    XComModel.set(msg.key, value, serialize=False, session=session, **owner.ids, **length)
    if msg.mapped_length is not None and not IS_3_4:
        from airflow.models.taskmap import TaskMap

        ids = owner.dag_id, owner.task_id, owner.run_id, owner.map_index
        session.merge(TaskMap(*ids, length=msg.mapped_length, keys=None))
