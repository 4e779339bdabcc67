"""`wf`: validate, run, inspect and draw workflows, with no Airflow."""
