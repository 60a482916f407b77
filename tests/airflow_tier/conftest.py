"""One Airflow on PostgreSQL for the whole tier. Its store is MinIO, which it knows only as a connection."""

import json
import shutil
from pathlib import Path

import pytest

from tests.airflow_tier.jobs import holdable, single_process
from tests.support.home import Home
from tests.support.local_airflow import airflow_up
from tests.support.minio import new_bucket
from tests.support.past_captures import PastCaptures

REPOSITORY = Path(__file__).parents[2]
PATIENT = {f"GROUPSHOT_{name}_S": "600" for name in ("AGENT_TIMEOUT", "STEP_TIMEOUT", "HANG_AFTER")}
CONFIG = """
[core]
auth_manager = tests.airflow_tier.auth_manager.OneDagAuthManager
simple_auth_manager_users = admin:admin,outsider:viewer,reader:viewer
[groupshot]
store_conn_id = traces
analysis_ranks_per_shard = 1
gc_older_than = 9000d
[scheduler]
# At the 0.1 s that `up` sets, the idle loop takes CPU that the tests need.
scheduler_idle_sleep_time = 0.3
scheduler_health_check_threshold = 20
task_instance_heartbeat_timeout = 15
task_instance_heartbeat_timeout_detection_interval = 2
[workers]
min_heartbeat_interval = 3
[triggerer]
job_heartbeat_sec = 2
triggerer_health_check_threshold = 10
"""


@pytest.fixture(scope="session")
def airflow(tmp_path_factory, minio):
    with pytest.MonkeyPatch.context() as patch:
        home = Home(tmp_path_factory.mktemp("home"), PYTHONPATH=str(REPOSITORY))
        for name, value in minio.items():  # for the tests alone: `home` has taken its environment already
            patch.setenv(name, value)
        home.store_uri = f"{new_bucket()}/captures-of-airflow"
        folder = home.path / "airflow"
        shutil.copytree(REPOSITORY / "examples/airflow", folder / "dags")
        (folder / "airflow.cfg").write_text(CONFIG)
        (folder / "passwords.json").write_text(json.dumps({"outsider": "outsider", "reader": "reader"}))
        with home, airflow_up(home, env=PATIENT) as started:
            assert started.login["database"] == "PostgreSQL", "install it: `make test-airflow`"
            connection = {
                "connection_id": "traces",
                "conn_type": "groupshot",
                "host": home.store_uri,
                "login": minio["AWS_ACCESS_KEY_ID"],
                "password": minio["AWS_SECRET_ACCESS_KEY"],
                "extra": json.dumps({"endpoint_url": minio["AWS_ENDPOINT_URL"], "region_name": "us-east-1"}),
            }
            started.call("POST", "/api/v2/connections", connection)
            yield started


@pytest.fixture(scope="session")
def llama(airflow):
    """Two ranks on two nodes, of which rank 1 is slow. With a shard for each, its analysis is mapped."""
    return holdable(airflow.home.ranks("llama", "--step-s=0.1", "--slow-rank=1"))


@pytest.fixture(scope="session")
def solo(airflow):
    return single_process(airflow.home, "solo", "node0")


@pytest.fixture
def past(airflow, tmp_path):
    return PastCaptures(tmp_path, airflow.home.store)
