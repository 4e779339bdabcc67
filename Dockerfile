FROM apache/airflow:3.4.1

COPY --chown=airflow pyproject.toml README.md /tmp/wf-airflow/
COPY --chown=airflow wf_core /tmp/wf-airflow/wf_core
COPY --chown=airflow wf_airflow /tmp/wf-airflow/wf_airflow
RUN pip install --no-cache-dir "apache-airflow==${AIRFLOW_VERSION}" "/tmp/wf-airflow[ai,parquet,postgres]"

# A new volume takes its owner from the folder that it is mounted on.
RUN mkdir -p /opt/airflow/runs
