"""Starts Airflow's four servers, waits until they work, restarts any that dies, and stops them all."""

import contextlib
import fcntl
import socket
import sys
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from groupshot.local.airflow import environment
from groupshot.local.airflow.postgres import find_postgres, running_postgres
from groupshot.local.airflow.processes import ManagedProcess, stop_all
from groupshot.remote.airflow_client import AirflowClient, AirflowError
from groupshot.remote.local_login import LOCK, LOGIN, Login, airflow_home, running_login
from groupshot_core.errors import GroupshotError
from groupshot_core.store.folder import FolderStore
from groupshot_tasks.runs.ids import CAPTURE_DAG_ID, REANALYZE_DAG_ID

# With Python's own threshold, collecting takes a fifth of the time that each server needs to start.
_RUN_AIRFLOW = "import gc, runpy; gc.set_threshold(100_000); runpy.run_module('airflow', run_name='__main__')"
_AIRFLOW = [sys.executable, "-P", "-c", _RUN_AIRFLOW]
_SERVERS = {
    "api-server": [],
    "scheduler": ["--skip-serve-logs"],  # the log servers would listen on every interface
    "triggerer": ["--skip-serve-logs"],
    "dag-processor": [],
}
_START_TIMEOUT_S = 600
_MAX_RESTARTS_PER_MINUTE = 3


class Stack(NamedTuple):
    login: Login
    uses_postgres: bool
    services: list[ManagedProcess]


@contextlib.contextmanager
def running_airflow(port: int, *, sqlite: bool, report: Callable[[str], None]) -> Iterator[Stack]:
    home, started_at = airflow_home(), datetime.now(UTC)
    with _locked(home), contextlib.ExitStack() as cleanup:
        port = _free_port(port)
        files, logs = FolderStore(home), home / "logs"
        keys = files.create_json("secrets.json", environment.Secrets())
        login = Login(
            url=f"http://127.0.0.1:{port}", username=environment.USERNAME, password=keys.admin_password
        )
        files.write_json(LOGIN, login)
        programs = None if sqlite else find_postgres()
        if programs:
            postgres = running_postgres(programs, home / "postgres", keys.database_password, logs)
            database_url, server = cleanup.enter_context(postgres)
            databases, stamp = [server], (home / "postgres").resolve() / "airflow-version"
        else:
            database_url, databases = f"sqlite:///{home / 'airflow.db'}", []
            stamp = home / "airflow.db-version"
            if not (home / "airflow.db").exists():
                stamp.unlink(missing_ok=True)
        variables = environment.prepare(home, keys, port, database_url)
        servers: list[ManagedProcess] = []
        cleanup.callback(stop_all, servers)
        if not stamp.exists() or stamp.read_text() != version("apache-airflow"):
            report("Preparing Airflow's database")
            servers.append(ManagedProcess("migrate", [*_AIRFLOW, "db", "migrate"], logs, env=variables))
            if servers[0].process.wait():
                raise GroupshotError(
                    "Airflow's database could not be prepared.", f"See {servers[0].log_path}."
                )
            servers.clear()
            stamp.write_text(version("apache-airflow"))
        report("Starting Airflow's API server, scheduler, triggerer and DAG processor")
        for name, arguments in _SERVERS.items():
            preload = {"GROUPSHOT_PRELOAD": str(name == "scheduler")}
            servers.append(ManagedProcess(name, [*_AIRFLOW, name, *arguments], logs, env=variables | preload))
        _await_ready(login, servers, started_at)
        yield Stack(login, programs is not None, databases + servers)


def keep_running(services: list[ManagedProcess], report: Callable[[str], None]) -> None:
    restarts_s: dict[str, list[float]] = {service.name: [] for service in services}
    while True:
        time.sleep(0.25)
        for service in (service for service in services if service.process.poll() is not None):
            restarts_s[service.name].append(time.monotonic())
            if (
                sum(restart_s > time.monotonic() - 60 for restart_s in restarts_s[service.name])
                > _MAX_RESTARTS_PER_MINUTE
            ):
                raise GroupshotError(f"The {service.name} keeps stopping.", f"See {service.log_path}.")
            report(f"The {service.name} stopped, and is starting again. See {service.log_path}.")
            service.kill_after(0)  # what it had forked
            service.start()


@contextlib.contextmanager
def _locked(home: Path) -> Iterator[None]:
    try:
        (home / "logs").mkdir(parents=True, exist_ok=True)
        home.chmod(0o700)  # it holds passwords
        lock = (home / LOCK).open("w")
    except OSError as error:
        raise GroupshotError(
            f"Cannot write in {home}: {error.strerror}.", "Set GROUPSHOT_HOME to a writable folder."
        ) from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            login = running_login()
            raise GroupshotError(
                f"This home's Airflow is already up{f', at {login.url}' if login else ''}.",
                "Use it, stop it with Ctrl-C where it runs, or set another GROUPSHOT_HOME.",
            ) from error
        yield


def _free_port(port: int) -> int:
    try:
        with socket.create_server(("127.0.0.1", port)) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise GroupshotError(f"Cannot listen on port {port}.", "Choose a free one with --port.") from error


def _await_ready(login: Login, servers: list[ManagedProcess], since: datetime) -> None:
    client = AirflowClient(login.url, username=login.username, password=login.password)
    deadline_s = time.monotonic() + _START_TIMEOUT_S
    while waiting_for := _not_ready(client, since):
        for server in servers:
            if server.process.poll() is not None:
                raise GroupshotError(f"Airflow's {server.name} did not start.", f"See {server.log_path}.")
        if time.monotonic() > deadline_s:
            raise GroupshotError(
                f"Airflow is not ready: {waiting_for}", f"See the logs in {servers[0].log_path.parent}."
            )
        time.sleep(0.5)


def _not_ready(client: AirflowClient, since: datetime) -> str | None:
    """Returns what is not working yet.

    The database remembers the last start's heartbeats and DAGs, so only newer ones count.
    """

    def is_new(moment: str | None) -> bool:
        return moment is not None and datetime.fromisoformat(moment) > since

    try:
        health = client.call("GET", "/api/v2/monitor/health")
        for name in ("scheduler", "triggerer", "dag_processor"):
            if not is_new(health[name][f"latest_{name}_heartbeat"]):
                return f"its {name} has sent no heartbeat."
        for dag_id in (CAPTURE_DAG_ID, REANALYZE_DAG_ID):
            if not is_new(client.call("GET", f"/api/v2/dags/{dag_id}")["last_parsed_time"]):
                return f"it has not parsed {dag_id}."
    except AirflowError as error:
        return error.cause
    return None
