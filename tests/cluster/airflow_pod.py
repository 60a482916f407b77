"""Runs the DAG once in our Airflow image, with Airflow's service account and deploy/airflow-values.yaml."""

import json

from tests.cluster import kube, training
from tests.cluster.kube import kubectl

_SCRIPT = """
import gc, json, os, runpy, sys
gc.set_threshold(100_000)  # Airflow starts sooner
from airflow.utils.db import upgradedb
upgradedb()
dag = runpy.run_path("/opt/airflow/dags/groupshot/capture.py")["dag"]
sys.exit(dag.test(run_conf=json.loads(os.environ["CONF"])).state != "success")
"""


def run_dag(installation, store_uri, conf):
    (values,) = kube.read_yaml("deploy/airflow-values.yaml")
    literals = [f"--from-literal={name}={value}" for name, value in installation.store_variables.items()]
    kubectl("-n", "airflow", "create", "secret", "generic", "groupshot-store", *literals)
    kubectl(
        "-n",
        "airflow",
        "create",
        "configmap",
        "groupshot-agent-ca",
        f"--from-file=ca.crt={installation.ca_path}",
    )
    settings = {variable["name"]: variable["value"] for variable in values["env"]} | {
        "GROUPSHOT_STORE": store_uri,
        "GROUPSHOT_ANALYSIS_IMAGE": "localhost/groupshot-analysis:dev",
        "GROUPSHOT_ANALYSIS_RANKS_PER_SHARD": "2",  # so that the map runs in pods too
        "GROUPSHOT_AGENT_CA_FILE": "/var/run/groupshot/ca.crt",
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "CONF": json.dumps(conf),
    }
    spec = training.pod_spec(_SCRIPT, **settings)
    spec |= {"serviceAccountName": "airflow-worker", "volumes": values["volumes"]}
    spec["containers"][0] |= {
        "image": "localhost/groupshot-airflow:dev",
        "envFrom": [{"secretRef": {"name": "groupshot-store"}}],
        "volumeMounts": values["volumeMounts"],
    }
    training.with_torch(spec)  # and with Airflow, which is in the same folder

    def ended():
        phase = kubectl("-n", "airflow", "get", "pod", "dag-run", "-o", "jsonpath={.status.phase}")
        return phase in ("Succeeded", "Failed") and phase

    with training.running("airflow", [training.pod("dag-run", spec)]):
        phase = kube.eventually(ended, "the DAG run", timeout_s=420)
        log = kubectl("-n", "airflow", "logs", "dag-run").splitlines()
        assert phase == "Succeeded", "\n".join([line for line in log if "[info " not in line][-100:])
