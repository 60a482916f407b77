"""Runs the real DAG once, in an Airflow with no servers. It is a process of its own, to hold Airflow's log.

That process gets ready at once, reads the run's conf from stdin, and answers with the capture's id.
"""

import contextlib
import gc
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import groupshot_dags
from groupshot.local.airflow.environment import without_airflow_settings
from groupshot_core.errors import GroupshotError
from groupshot_tasks.runs.ids import capture_id_of_run


class EmbeddedRun:
    def __init__(self, process: subprocess.Popen[str], log_path: Path) -> None:
        self.process = process
        self.log_path = log_path

    def trigger(self, conf: dict[str, Any]) -> str:
        """Returns the capture's id as the run begins."""
        assert self.process.stdin and self.process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(conf), file=self.process.stdin, flush=True)
        capture_id: str = self.process.stdout.readline().strip()
        if not capture_id:
            raise GroupshotError("The embedded Airflow did not start.", f"See {self.log_path}.")
        return capture_id


@contextlib.contextmanager
def embedded_airflow(airflow_home: Path) -> Iterator[EmbeddedRun]:
    airflow_home.mkdir(parents=True, exist_ok=True)
    environment = without_airflow_settings() | {
        "AIRFLOW_HOME": str(airflow_home),
        "AIRFLOW__CORE__DAGS_FOLDER": str(Path(groupshot_dags.__file__).parent),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
    }
    log_path = airflow_home / "last-run.log"
    with (
        log_path.open("w") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=environment,
            text=True,
            start_new_session=True,  # Ctrl-C cancels the capture, and the run must live to write its manifest
        ) as process,
    ):
        try:
            yield EmbeddedRun(process, log_path)
        finally:
            process.kill()


def _run_dag() -> int:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Airflow logs to stdout
    gc.set_threshold(100_000)  # importing large libraries makes many objects and no garbage

    from airflow.models.dagrun import DagRun
    from airflow.utils.db import upgradedb
    from airflow.utils.types import DagRunType

    from groupshot_dags.capture import dag

    upgradedb()
    conf = json.loads(sys.stdin.readline())
    now = datetime.now(UTC)
    run_id = DagRun.generate_run_id(run_type=DagRunType.MANUAL, logical_date=now, run_after=now)
    print(capture_id_of_run(dag.dag_id, run_id, now), file=answers, flush=True)
    return 0 if dag.test(run_after=now, logical_date=now, run_conf=conf).state == "success" else 1


if __name__ == "__main__":
    sys.exit(_run_dag())
