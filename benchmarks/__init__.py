"""The same work on wf-airflow and on its peers. `docs/performance.md` gives the method."""
