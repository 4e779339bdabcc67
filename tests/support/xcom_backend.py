"""An XCom backend that, like one for object storage, puts a reference in the database.

It does so only for the DAG `backed`.
"""

from airflow.sdk.bases.xcom import BaseXCom


class WrappingBackend(BaseXCom):
    @staticmethod
    def serialize_value(value, **where):
        stored = BaseXCom.serialize_value(value, **where)
        return f"elsewhere:{stored}" if where.get("dag_id") == "backed" else stored
