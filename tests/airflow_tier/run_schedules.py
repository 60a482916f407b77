"""Runs each schedule's DAG once, with no servers, and writes the states to the file that it is given."""

import gc
import json
import sys
from pathlib import Path

from airflow.utils.db import upgradedb

from groupshot_dags.schedules import dags

gc.set_threshold(100_000)  # the libraries that the tasks import are many objects and no garbage
upgradedb()
states = {}
for dag in dags:
    run = dag.test()
    states[dag.dag_id.rpartition("_")[2]] = [run.state, run.get_task_instance("notify").state]
Path(sys.argv[1]).write_text(json.dumps(states))
