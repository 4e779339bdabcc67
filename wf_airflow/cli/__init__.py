"""The `airflow wf` commands."""
