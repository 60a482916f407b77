"""Jobs that die, and what is still known of them afterwards."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from groupshot.local.agents import start_agent, stop_agent
from groupshot_tasks.inspection.stacks import take_stacks
from groupshot_tasks.jobs.fleet import Scope, find_job
from tests.support.waiting import wait_until

pytestmark = pytest.mark.jobs


def await_pulses(home, name):
    found = find_job(home.fleet.survey(Scope(name)), name)
    assert all(rank.look.pulse.last_steps_s for rank in take_stacks(found, home.fleet).ranks)


def post_mortem(job):
    for process in job.processes:
        process.wait(120)
    result = job.home.cli("stacks", job.name, "--json")
    assert result.returncode == 0, result.stderr
    printed = json.loads(result.stdout)
    assert printed["past"] and all(rank["look"]["pulse"]["last_steps_s"] for rank in printed["ranks"])
    return printed


def test_after_a_time_out_the_stacks_that_the_agent_took_name_the_rank_that_never_came(home):
    home.environment["GROUPSHOT_HANG_AFTER_S"] = "1"
    job = home.torchrun("late", nodes=1)
    shorten = "import datetime; dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=7))"
    job.run_in(0, shorten)
    # A slow clean-up, in which the agent takes its stacks again and finds no collective open.
    job.run_in(0, "import atexit; atexit.register(time.sleep, 6)")
    job.run_in(1, "def oversleep(): time.sleep(600)\noversleep()", wait=False)
    job.processes[0].wait(120)
    # As when the pod is deleted and the agent upgraded.
    post_mortem(job)
    agent = home.agent("node0")
    stop_agent(agent)
    shutil.rmtree(agent.shared_dir)
    start_agent(agent)

    printed = post_mortem(job)
    assert (printed["first_to_go"]["ranks"], printed["first_to_go"]["how"]) == ([0], "timed_out")
    (finding,) = printed["findings"]
    assert finding["ranks"] == [1] and "Rank 1 was at oversleep" in finding["evidence"]
    assert "fewer" not in finding["evidence"]  # it is a backward pass behind only because it is stuck
    assert "late (past)" in home.cli("stacks", "late").stdout
    brief = home.cli("stacks", "late", "--markdown").stdout
    assert "ranks, ended" in brief and "### Endings\n\n- Rank 0" in brief


def test_a_crash_is_told_from_the_errors_that_it_causes_in_other_ranks(home):
    job = home.ranks("broken")
    job.run_in(1, "def divide(): 1 / 0\ndivide()", wait=False)
    printed = post_mortem(job)
    first = printed["first_to_go"]
    assert (first["ranks"], first["how"], printed["findings"]) == ([1], "exception", [])
    assert "divide (<string>:1): ZeroDivisionError" in first["evidence"]
    assert [rank["ending"]["how"] for rank in printed["ranks"]] == ["peer_lost", "exception"]


@pytest.fixture
def cgroup():
    """A memory cgroup of the test's own, under the one that it runs in."""
    lines = [line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = next((f"memory{path}" for _, controllers, path in lines if controllers == "memory"), None)
    folder = Path(f"/sys/fs/cgroup/{own}/groupshot-test-{os.getpid()}")
    try:
        folder.mkdir()
    except OSError:
        pytest.skip("this takes root and cgroup v1")
    yield folder
    wait_until(lambda: not (folder / "cgroup.procs").read_text())
    folder.rmdir()


def test_a_rank_that_the_kernel_kills_for_memory_went_first(cgroup, home):
    job = home.ranks("greedy", one_node=True)
    await_pulses(home, "greedy")
    for limit in cgroup.glob("memory.swappiness"):
        limit.write_text("0")
    (cgroup / "memory.limit_in_bytes").write_text(str(100 << 20))
    (cgroup / "cgroup.procs").write_text(str(job.processes[0].pid))
    job.run_in(0, "torch.ones(100 << 20)", wait=False)
    first = post_mortem(job)["first_to_go"]
    assert (first["ranks"], first["how"]) == ([0], "killed") and "out-of-memory kill" in first["evidence"]


def test_an_abort_is_told_from_the_end_that_the_launcher_gives_the_others(home):
    job = home.torchrun("aborted", nodes=1)
    await_pulses(home, "aborted")
    job.run_in(0, "time.sleep(600)", wait=False)
    wait_until(lambda: not (job.control / "0.run").exists())
    os.kill(next(each.pid for each in home.workers("aborted") if each.rank == 1), signal.SIGABRT)
    wait_until(lambda: all(rank["ending"]["signal"] for rank in post_mortem(job)["ranks"]))
    printed = post_mortem(job)
    assert [rank["ending"]["signal"] for rank in printed["ranks"]] == ["SIGTERM", "SIGABRT"]
    assert printed["first_to_go"]["ranks"] == [1] and "by SIGABRT" in printed["first_to_go"]["evidence"]
    # An agent on Kubernetes cannot see the processes, and has only the launcher's notes.
    notes = home.agent("node0").shared_dir.glob("*/*/exit-status.json")
    assert sorted(json.loads(path.read_text())["returncode"] for path in notes) == [-15, -6]
    for command in ("capture", "doctor"):
        result = home.cli(command, "aborted")
        assert "`groupshot stacks aborted` says" in " ".join((result.stdout + result.stderr).split())


def test_a_kill_for_memory_in_another_cgroup_is_not_the_ranks(cgroup, home):
    job = home.ranks("bystander", one_node=True)
    await_pulses(home, "bystander")
    (cgroup / "memory.swappiness").write_text("0")
    (cgroup / "memory.limit_in_bytes").write_text(str(20 << 20))
    greedy = f"import os; open('{cgroup}/cgroup.procs', 'w').write(str(os.getpid())); b'x' * (200 << 20)"
    assert subprocess.run([sys.executable, "-c", greedy]).returncode == -9
    job.processes[0].kill()
    printed = post_mortem(job)
    assert printed["findings"] == [] and "out-of-memory" not in printed["first_to_go"]["evidence"]


def test_running_out_of_memory_gives_the_limit_and_the_growth(cgroup, home):
    job = home.ranks("leaky", one_node=True)
    (cgroup / "memory.swappiness").write_text("0")
    (cgroup / "memory.limit_in_bytes").write_text(str(400 * 10**6 // 4096 * 4096))
    (cgroup / "cgroup.procs").write_text(str(job.processes[0].pid))
    leak = "torch.kept = []; model.register_forward_pre_hook(lambda *_: torch.kept.append(torch.ones(10**6)))"
    job.run_in(0, leak)
    (finding,) = post_mortem(job)["findings"]
    assert (finding["cause"], finding["ranks"]) == ("out_of_memory", [0])
    assert "at its limit of 400 MB. Its own memory grew from" in finding["evidence"]
