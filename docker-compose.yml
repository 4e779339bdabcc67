# The production shape, on one machine: `docker compose up`, then http://localhost:8080 (admin / admin).
# The secrets here are for trying it out. Put your own in a .env file, under the names in ${…}.
name: wf-airflow

x-airflow: &airflow
  build: .
  environment: &environment
    AIRFLOW__API__BASE_URL: http://localhost:8080/
    AIRFLOW__API__SECRET_KEY: ${WF_SECRET:-only-for-trying-it-out-so-set-your-own-secret-of-64-or-more-letters}
    AIRFLOW__API_AUTH__JWT_SECRET: ${WF_SECRET:-only-for-trying-it-out-so-set-your-own-secret-of-64-or-more-letters}
    AIRFLOW__CELERY__BROKER_URL: redis://redis:6379/0
    AIRFLOW__CELERY__RESULT_BACKEND: db+postgresql://airflow:${WF_DATABASE_PASSWORD:-airflow}@postgres:5432/airflow
    AIRFLOW__CELERY__WORKER_CONCURRENCY: "2"
    AIRFLOW__CORE__AUTH_MANAGER: airflow.providers.fab.auth_manager.fab_auth_manager.FabAuthManager
    AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION: "False"
    AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://api-server:8080/execution/
    AIRFLOW__CORE__EXECUTOR: CeleryExecutor
    AIRFLOW__CORE__FERNET_KEY: ${WF_FERNET_KEY:-b25seS1mb3ItdHJ5aW5nLWl0LW91dC1zZXQtb3duISE=}
    AIRFLOW__CORE__LOAD_EXAMPLES: "False"
    AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: postgresql+psycopg2://airflow:${WF_DATABASE_PASSWORD:-airflow}@postgres:5432/airflow
    # How soon the tasks of a worker that has died are retried.
    AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT: "45"
    AIRFLOW__WF_AIRFLOW__DATABASE: postgresql://airflow:${WF_DATABASE_PASSWORD:-airflow}@wf-database:5432/wf
    AIRFLOW__WF_AIRFLOW__TRUSTED_STORES: file:///opt/airflow/runs
    WF_ADMIN_PASSWORD: ${WF_ADMIN_PASSWORD:-admin}
  volumes:
    - ./dags:/opt/airflow/dags:ro
    - logs:/opt/airflow/logs
    - runs:/opt/airflow/runs
  depends_on:
    init: {condition: service_completed_successfully}
  restart: unless-stopped

x-checks: &checks {interval: 30s, timeout: 30s, retries: 5, start_period: 90s, start_interval: 5s}

x-worker: &worker
  <<: *airflow
  command: [celery, worker, --skip-serve-logs]
  environment:
    <<: *environment
    # Only the worker's main process gets SIGTERM, so that its running tasks can finish.
    DUMB_INIT_SETSID: "0"
  depends_on:
    init: {condition: service_completed_successfully}
    api-server: {condition: service_healthy}
  healthcheck:
    <<: *checks
    test:
      - CMD-SHELL
      - celery --app airflow.providers.celery.executors.celery_executor.app inspect ping -d "celery@$$HOSTNAME"

services:
  postgres: &postgres
    image: postgres:15
    environment:
      POSTGRES_USER: airflow
      POSTGRES_PASSWORD: ${WF_DATABASE_PASSWORD:-airflow}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck: {<<: *checks, test: [CMD, pg_isready, --host, 127.0.0.1, --username, airflow]}
    restart: unless-stopped

  # The cache and the rate limits, apart from Airflow's own database.
  wf-database:
    <<: *postgres
    environment:
      POSTGRES_DB: wf
      POSTGRES_USER: airflow
      POSTGRES_PASSWORD: ${WF_DATABASE_PASSWORD:-airflow}
    volumes: ["wf-database:/var/lib/postgresql/data"]

  redis:
    # Later versions of Redis have another licence.
    image: redis:7.2-bookworm
    healthcheck: {<<: *checks, test: [CMD, redis-cli, ping]}
    restart: unless-stopped

  init:
    <<: *airflow
    command:
      - bash
      - -ec
      - |
        airflow db migrate
        airflow pools import /opt/airflow/dags/pools.json
        airflow users create --role Admin --username admin --password "$$WF_ADMIN_PASSWORD" \
          --firstname Admin --lastname User --email admin@example.com
    depends_on:
      postgres: {condition: service_healthy}
      redis: {condition: service_healthy}
      wf-database: {condition: service_healthy}
    restart: "no"

  api-server:
    <<: *airflow
    command: [api-server]
    ports: ["127.0.0.1:8080:8080"]
    healthcheck: {<<: *checks, test: [CMD, curl, --fail, "http://localhost:8080/api/v2/version"]}

  scheduler:
    <<: *airflow
    command: [scheduler, --skip-serve-logs]
    healthcheck: {<<: *checks, test: [CMD, airflow, jobs, check, --job-type, SchedulerJob, --local]}

  dag-processor:
    <<: *airflow
    command: [dag-processor]
    healthcheck: {<<: *checks, test: [CMD, airflow, jobs, check, --job-type, DagProcessorJob, --local]}

  triggerer:
    <<: *airflow
    command: [triggerer, --skip-serve-logs]
    healthcheck: {<<: *checks, test: [CMD, airflow, jobs, check, --job-type, TriggererJob, --local]}

  worker-1: *worker
  worker-2: *worker

volumes:
  logs:
  postgres:
  runs:
  wf-database:
