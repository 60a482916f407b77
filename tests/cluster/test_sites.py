"""What real sites bring: ranks that ssh starts, quotas, a late agent, and an Airflow outside the cluster."""

import json
import os
import subprocess
import sys

import pytest

from groupshot_core.formats.layout import read_manifest
from groupshot_core.store import open_store
from groupshot_tasks.catalog.listing import list_captures
from tests.cluster import kube, training
from tests.cluster.kube import eventually, kubectl, run
from tests.cluster.test_discovery import owned_pod

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]

SSHD = """
cp -L /keys/* /dev/shm/; chmod 600 /dev/shm/key; mkdir -p /run/sshd
echo sshd:x:100:100::/run/sshd:/bin/false >>/etc/passwd
exec /usr/sbin/sshd -De -f /dev/null -h /dev/shm/key -o AuthorizedKeysFile=/dev/shm/key.pub -o StrictModes=no
"""
MPIRUN = """
cp -L /keys/key /dev/shm/; chmod 600 /dev/shm/key
exec orterun --allow-run-as-root --host "$HOSTS" -x MARK python /keys/rank.py
"""


def test_ranks_that_mpirun_starts_through_sshd_are_captured(installed, tmp_path):
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "key")
    files = {name: (tmp_path / name).read_text() for name in ("key", "key.pub")}
    files["rank.py"] = "import sys; sys.path.append('/site-packages')" + training.LONE_RANK
    keys = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}, "stringData": files}

    def template(script, **variables):
        spec = training.with_torch(training.pod_spec("", **variables))
        spec["volumes"].append({"name": "keys", "secret": {"secretName": "keys"}})
        container = spec["containers"][0]
        container["volumeMounts"].append({"name": "keys", "mountPath": "/keys"})
        container |= {"image": "localhost/mpi:dev", "command": ["sh", "-c", script]}
        return {"template": {"spec": spec}}

    ssh_options = "-i /dev/shm/key -o StrictHostKeyChecking=no -o ConnectionAttempts=60"
    roles = {
        "Worker": template(SSHD),
        "Launcher": template(MPIRUN, MARK="m", OMPI_MCA_plm_rsh_args=ssh_options),
    }
    mpi_job = {"apiVersion": "kubeflow.org/v2beta1", "kind": "MPIJob", "spec": {"mpiReplicaSpecs": roles}}
    armed = kube.armed([mpi_job])[0]["spec"]["mpiReplicaSpecs"]
    worker, launcher = (armed[role]["template"]["spec"] for role in roles)

    # From here on, this does what mpi-operator would.
    labels = {"training.kubeflow.org/job-name": "fit", "training.kubeflow.org/operator-name": "mpi-operator"}
    workers = [
        owned_pod(f"fit-{node}", worker | {"nodeName": node}, labels, "kubeflow.org/v2beta1 MPIJob fit")
        for node in ("node1", "node2")
    ]
    with training.running("team-b", [keys, *workers]):
        kubectl(
            "-n",
            "team-b",
            "wait",
            "pod/fit-node1",
            "pod/fit-node2",
            "--for=condition=Ready",
            "--timeout=120s",
        )
        hosts = [
            pod["status"]["podIP"] for pod in kube.pods("team-b", "-l", "training.kubeflow.org/job-name")
        ]
        launcher["containers"][0]["env"].append({"name": "HOSTS", "value": ",".join(hosts)})
        with training.running("team-b", [training.indexed_job("fit-launcher", launcher, 1, labels)]):
            job = training.await_job("team-b/mpijob/fit", training.is_live)
            manifest = training.Capture("team-b/fit", seconds=1).dispatch().finish()
    assert (job.uid, manifest.outcome) == ("uid-of-fit", "complete"), manifest.targets
    assert [(target.rank, target.pod) for target in manifest.targets] == [(0, "fit-node1"), (1, "fit-node2")]


@pytest.mark.parametrize("options", [[], ["--sidecar"]])
def test_a_pod_that_just_fits_its_quota_and_range_is_admitted_armed(options):
    amounts = {"cpu": "2", "memory": "2Gi"}
    room = (
        {"limits.cpu": "2250m", "limits.memory": "2560Mi"}
        if options
        else {f"limits.{k}": v for k, v in amounts.items()}
    )
    quota = {
        "apiVersion": "v1",
        "kind": "ResourceQuota",
        "metadata": {"name": "tight"},
        "spec": {"hard": room},
    }
    spec = training.pod_spec("")
    spec["containers"][0]["resources"] = {"limits": amounts}
    with training.running("people", [quota]):
        eventually(
            lambda: "used" in kubectl("-n", "people", "get", "quota", "tight", "-o", "json"), "the quota"
        )
        pod = kube.armed([training.pod("x", spec)], *options)[-1]
        admitted = kubectl(
            "-n", "people", "create", "--dry-run=server", "-o", "json", "-f", "-", stdin=json.dumps(pod)
        )
    assert json.loads(admitted)["status"]["qosClass"] == "Guaranteed"


_OUTSIDE = """
import gc, sys
gc.set_threshold(100_000)  # Airflow starts sooner
from airflow.utils.db import upgradedb
upgradedb()
from groupshot_dags.capture import dag
conf = {"job": "train", "steps": 2, "ranks": "0", "kubernetes_conn_id": "far"}
sys.exit(dag.test(run_conf=conf).state != "success")
"""


def test_an_airflow_outside_reaches_the_cluster_through_a_connection(installed, train, tmp_path):
    extra = {"kube_config": installed.kubeconfig_of("outside").read_text(), "namespace": "team-a"}
    environment = os.environ | {
        "AIRFLOW_CONN_FAR": json.dumps({"conn_type": "kubernetes", "extra": extra}),
        "AIRFLOW_HOME": str(tmp_path),
        "AIRFLOW__CORE__DAGS_FOLDER": str(kube.ROOT / "dags/groupshot_dags"),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "GROUPSHOT_STORE": "s3://traces/teams/{namespace}",
        "KUBECONFIG": str(tmp_path / "none"),
    }
    command = ["nsenter", "--net=/run/netns/laptop", sys.executable, "-c", _OUTSIDE]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, "\n".join(line for line in done.stdout.splitlines() if "[info " not in line)[
        -6000:
    ]
    (capture,) = list_captures(open_store("s3://traces/teams/team-a"))
    manifest = read_manifest(capture)
    assert (manifest.outcome, manifest.cluster, manifest.namespace) == ("complete", "far", "team-a")
