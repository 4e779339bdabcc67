"""What the routes and the commands do, where Airflow's database is. It imports no DAG code."""
