"""An XCom backend that, like one for object storage, puts a reference in the database.

It does so only for the DAG `backed`.
"""

from airflow.sdk.bases.xcom import BaseXCom


class WrappingBackend(BaseXCom):
    @staticmethod
    def serialize_value(value, **where):
        stored = BaseXCom.serialize_value(value, **where)
        return f"elsewhere:{stored}" if where.get("dag_id") == "backed" else stored

    @classmethod
    def store_value(cls, coordinate, key, value):
        """Airflow 3.4 calls this instead."""
        return cls.serialize_value(value, dag_id=coordinate.dag_id)
