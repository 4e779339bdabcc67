"""What a DAG file or Airflow's configuration declares about a workflow task."""
