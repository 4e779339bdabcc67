"""Where Airflow keeps runs, and what it keeps beside them."""
