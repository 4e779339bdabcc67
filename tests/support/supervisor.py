"""Answers the requests of one try of a task, as its supervisor and Airflow's API would."""

import json
import threading

from airflow.models.taskmap import TaskMap
from airflow.models.xcom import XComModel
from airflow.sdk.exceptions import ErrorType
from airflow.sdk.execution_time import comms
from sqlalchemy import select

from wf_airflow.server import database
from wf_airflow.state.address import Address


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
                value = database.XComs(session, Address.of(msg)).get(msg.key)
                return comms.XComResult(key=msg.key, value=value)
            case comms.GetXComCount():
                return comms.XComCountResponse(len=len(_mapped_xcoms(session, msg)))
            case comms.GetXComSequenceItem():
                return comms.XComSequenceIndexResult(root=_mapped_xcoms(session, msg)[msg.offset])
            case comms.GetXComSequenceSlice():
                return comms.XComSequenceSliceResult(root=_mapped_xcoms(session, msg))
            case comms.SetXCom():
                owner = Address.of(msg)
                database.XComs(session, owner).set(msg.key, json.loads(json.dumps(msg.value)))
                if msg.mapped_length is not None:
                    ids = owner.dag_id, owner.task_id, owner.run_id, owner.map_index
                    session.merge(TaskMap(*ids, length=msg.mapped_length, keys=None))
            case comms.DeleteXCom():
                database.XComs(session, Address.of(msg)).delete(msg.key)
            case comms.GetTaskStates():
                asked = self.address.beside(msg.task_ids[0], msg.map_index)
                states = {asked.task_id: database.task_state(session, asked)}
                return comms.TaskStatesResult(task_states={asked.run_id: states})
            case comms.ValidateInletsAndOutlets():
                return comms.InactiveAssetsResult(inactive_assets=[])
            case comms.GetTaskRescheduleStartDate():
                return comms.TaskRescheduleStartDate(start_date=None)
            case _:
                self.sent[type(msg)] = msg
        return None


def _mapped_xcoms(session, msg):
    ids = {"dag_id": msg.dag_id, "run_id": msg.run_id, "task_id": msg.task_id, "key": msg.key}
    return list(session.scalars(select(XComModel.value).filter_by(**ids).order_by("map_index")))
