import gc
import json
import os
import sys

import pytest

from tests.support.home import Home
from tests.support.minio import new_bucket, running_minio

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
gc.set_threshold(100_000)  # large libraries and made traces are many objects and no garbage


@pytest.fixture(autouse=True)
def isolated_settings(tmp_path, monkeypatch):
    """No test sees the developer's own home, store or Airflow."""
    monkeypatch.setenv("GROUPSHOT_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("GROUPSHOT_STORE", raising=False)
    monkeypatch.delenv("GROUPSHOT_AIRFLOW_URL", raising=False)


@pytest.fixture
def home(tmp_path):
    with Home(tmp_path / "home") as made:
        yield made


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command line in this process. The result has `status`, `out`, `err` and `json`."""
    from groupshot.cli.main import main

    class Result:
        def __init__(self, *arguments):
            monkeypatch.setattr(sys, "argv", ["groupshot", *map(str, arguments)])
            with pytest.raises(SystemExit) as ended:
                main()
            self.status = ended.value.code or 0
            self.out, self.err = capsys.readouterr()

        @property
        def json(self):
            return json.loads(self.out)

    return Result


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with running_minio(tmp_path_factory.mktemp("minio")) as variables:
        yield variables


@pytest.fixture
def s3_uri(minio, monkeypatch):
    """A new bucket, with boto3's variables set for this test."""
    for name, value in minio.items():
        monkeypatch.setenv(name, value)
    return f"{new_bucket()}/some/prefix"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI a tier that skips has failed: otherwise a missing server would look like a pass."""
    report = yield
    tiers = {line.partition(":")[0] for line in item.config.getini("markers") if "(make test-" in line} - {
        "gpu"
    }
    if report.skipped and os.environ.get("CI") and any(map(item.get_closest_marker, tiers)):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report
