"""Parquet files on the tests' S3 server, for the DAGs in `dags/reading.py`."""

import fsspec
import pyarrow
import pyarrow.parquet


def _files(s3):
    options = {"endpoint_url": s3, "key": "test", "secret": "test", "use_listings_cache": False}
    return fsspec.filesystem("s3", client_kwargs={"region_name": "us-east-1"}, **options)


def put_rows(s3, folder, count):
    """Write so many rows, in two files. Gives the DAG's `source` and `target`."""
    for number, ids in enumerate((range(count // 2), range(count // 2, count))):
        table = pyarrow.table({"id": ids, "text": [f"row {n}" for n in ids]})
        with _files(s3).open(f"runs/{folder}/in-{number}.parquet", "wb") as file:
            pyarrow.parquet.write_table(table, file)
    url = f"s3://moto@runs/{folder}"
    return {"source": f"{url}/in-?.parquet", "target": f"{url}/out.parquet"}


def ids_in(s3, folder):
    files = _files(s3)
    assert files.exists(f"runs/{folder}/out.parquet/_SUCCESS")
    parts = files.cat(f"runs/{folder}/out.parquet/part-*")
    tables = (pyarrow.parquet.read_table(pyarrow.py_buffer(parts[name])) for name in sorted(parts))
    return [number for table in tables for number in table["id"].to_pylist()]
