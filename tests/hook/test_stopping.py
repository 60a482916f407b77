"""Whatever a capture starts can be stopped with no optimizer step, and its pause has a bound."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from groupshot.local.agents import start_agent
from groupshot_core.formats.layout import capture_in
from groupshot_tasks.catalog.stage_records import request_cancel
from groupshot_tasks.stages.profilers_off import STILL_ON
from tests.support.home import JOB_PYTHON, Home, TrainingJob
from tests.support.waiting import wait_until

pytestmark = pytest.mark.xdist_group("stopping")
# Neither ends a step before the file `go-on` appears. The first keeps saying whether it is being profiled.
VALIDATE = """
while not (options.control / "go-on").exists():
    with torch.no_grad():
        model(torch.randn(8, 16))
    (options.control / "state.new").write_text(str(torch.autograd._profiler_enabled()))
    (options.control / "state.new").rename(options.control / "profiled")
    time.sleep(0.01)
"""
BLOCK = 'os.mkfifo(options.control / "fifo"); open(options.control / "fifo").close()'
MANY_OPERATORS = "x = torch.ones(1)\nfor _ in range(10_000): x.add_(1)"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Home(tmp_path_factory.mktemp("stopping")) as home:
        job = home.alone("one")
        yield job
        assert job.finish() == [0] and job.log == ""


def cancel_latest(home):
    request_cancel(capture_in(home.store, home.capture_ids()[0]))


def end_during_validation(job, end):
    """Returns the capture's target, having seen the profiler on in the validation and off after `end`."""
    profiled, go_on = job.control / "profiled", job.control / "go-on"
    with ThreadPoolExecutor() as pool:
        running = job.home.start_capture(pool, job.name, "triggered", steps=600)
        job.run_in(0, VALIDATE, wait=False)
        wait_until(lambda: profiled.exists() and profiled.read_text() == "True")
        end(job.home)
    target = running.result().targets[0]
    profiled.unlink()
    wait_until(profiled.exists)
    try:
        assert profiled.read_text() == "False" and STILL_ON not in target.detail
    finally:
        go_on.touch()
        wait_until((job.control / "0.done").exists)
        go_on.unlink()
        profiled.unlink()
    return target


def test_a_cancel_stops_the_profiler_in_a_validation_loop(shared):
    assert end_during_validation(shared, cancel_latest).reason == "cancelled"
    shared.home.capture("one", steps=1).complete()


def test_a_time_out_stops_it_too(shared, monkeypatch):
    monkeypatch.setenv("GROUPSHOT_STEP_TIMEOUT_S", "2")
    assert end_during_validation(shared, lambda home: None).reason == "no_steps"


@pytest.mark.jobs
def test_a_training_thread_that_is_not_the_main_one_is_stopped_too(home):
    job = TrainingJob(home, "threaded")
    job.launch([JOB_PYTHON, *job.script("--mode=alone", "--on-thread")]).await_training(1)
    assert end_during_validation(job, cancel_latest).reason == "cancelled"
    job.run_in(0, "assert not torch.nn.modules.module._global_forward_pre_hooks")
    assert job.finish() == [0]


def test_a_profiler_that_cannot_be_stopped_yet_is_said_to_be_on(shared):
    home = shared.home
    with ThreadPoolExecutor() as pool:
        running = home.start_capture(pool, "one", "triggered", steps=600)
        shared.run_in(0, BLOCK, wait=False)
        wait_until((shared.control / "fifo").exists)
        cancelled = home.cli("cancel", "latest")
    try:
        assert STILL_ON in running.result().targets[0].detail and f"Rank 0: {STILL_ON}" in cancelled.stdout
    finally:
        (shared.control / "fifo").open("w").close()
    wait_until(lambda: home.workers("one")[0].capture_id is None)
    home.capture("one", steps=1).complete()


@pytest.mark.parametrize("window", [{"seconds": 6}, {"steps": 600}], ids=["seconds", "steps"])
def test_a_window_ends_early_to_bound_the_pause_and_delivers_what_it_has(shared, window):
    with ThreadPoolExecutor() as pool:
        running = shared.home.start_capture(pool, "one", "triggered", max_pause=0.3, **window)
        for _ in range(20):
            shared.run_in(0, MANY_OPERATORS)
    taken = running.result().complete()
    target = taken.targets[0]
    assert target.ended_early and "over 0.3 s (--max-pause)" in target.notes[0]
    assert 1 <= target.window.num_steps < 600 and target.window.end_ns - target.window.start_ns < 5.9e9
    assert 10_000 < target.event_counts["cpu_op"] < 600_000  # of 1,000,000 that the job ran


def test_memory_that_the_job_frees_again_is_not_taken_for_the_profilers(shared, monkeypatch):
    """A few survivors keep the heap from shrinking, so resident memory grows by 100 MB and stays."""
    monkeypatch.setenv("GROUPSHOT_MEMORY_BUDGET_MB", "500")
    fragment = (
        "pieces = [bytearray(b'x' * 100_000) for _ in range(1000)]; torch.kept = pieces[::100]; del pieces"
    )
    with ThreadPoolExecutor() as pool:
        running = shared.home.start_capture(pool, "one", "triggered", steps=40)
        shared.run_in(0, fragment)
    assert not running.result().complete().targets[0].ended_early


def test_the_jobs_own_checkpoint_is_not_reported_as_our_pause(shared):
    with ThreadPoolExecutor() as pool:
        running = shared.home.start_capture(pool, "one", "triggered", seconds=5)
        shared.run_in(0, "time.sleep(2)")
    assert running.result().complete().targets[0].cost.pause_ms < 1500


@pytest.mark.jobs
@pytest.mark.parametrize("window", [{"seconds": 40}, {"steps": 900}], ids=["seconds", "steps"])
def test_a_job_whose_folder_is_deleted_stops_profiling_and_registers_again(home, window):
    job, agent = home.alone("homeless"), home.agent("node0")
    with ThreadPoolExecutor() as pool:
        running = home.start_capture(pool, "homeless", "triggered", **window)
        # The hook may write a file into a folder just as that is being emptied.
        wait_until(
            lambda: shutil.rmtree(agent.shared_dir, ignore_errors=True) or not agent.shared_dir.exists()
        )
        assert running.result().manifest.outcome == "failed"
    agent.shared_dir.mkdir()
    start_agent(agent)
    wait_until(lambda: home.workers("homeless"), timeout_s=20, what="the window to end early")
    assert "workload.py" in home.cli("stacks", "homeless").stdout
    wait_until(lambda: home.capture("homeless", seconds=0.5).complete().targets[0].engine == "kineto")
    assert job.finish() == [0] and job.log == ""
