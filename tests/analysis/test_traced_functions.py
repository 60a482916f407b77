"""A trace that was recorded with stacks names the function, with no always-on records."""

import pytest

from groupshot_analysis.per_rank.decoding import sorted_runs
from groupshot_analysis.pipeline.analyze import analyze_capture
from groupshot_core.formats.findings import Code
from tests.support.made_gpu_jobs import GpuJob
from tests.support.made_jobs import captured, cpu_job
from tests.support.made_traces import Analyzed, span

SLEEP = "<built-in function sleep>"
TRAINER = "transformers/trainer.py(300): _maybe_log"
CALLBACK, LOG, DUMP = "train.py(10): on_step_end", "train.py(20): log", "lib/io.py(30): dump"
READ = (["train.py(50): read_loss", "<built-in method item of Tensor object at 0x7f01>"], "read")


def cpu_finding(folder, own_stack, their_stack, fault="pause_us", change=lambda job: None):
    faults = {rank: {fault: 1000, "stack": their_stack} for rank in range(4)} | {
        2: {fault: 9000, "stack": own_stack}
    }
    change(job := cpu_job(faults=faults))
    (finding,) = analyze_capture(captured(folder, job)).findings
    assert finding.ranks == [2]
    return finding


@pytest.mark.parametrize(
    ("own_stack", "their_stack", "function", "words"),
    [
        ([TRAINER, CALLBACK, LOG, DUMP], [TRAINER], "log", "log (train.py:20), mostly in dump (io.py:30)"),
        (["train.py(5): report", LOG], ["train.py(5): report"], "log", "its peers spend none"),
        (
            [LOG, DUMP, SLEEP],
            [LOG, DUMP],
            "dump",
            "dump (io.py:30), mostly in sleep(); its peers spend 1.3 ms",
        ),
        (["torch/serialization.py(9): save", SLEEP], [TRAINER], None, "in save (torch/serialization.py:9)"),
        (["json/__init__.py(7): dumps"], [TRAINER], None, "in dumps (json/__init__.py:7)"),
        ([LOG, LOG, LOG], [TRAINER], "log", "spends 9.3 ms a step in log"),
    ],
    ids=["outermost", "below a shared one", "all shared", "torch's", "Python's", "recursive"],
)
def test_the_function_that_tells_the_rank_from_its_peers(tmp_path, own_stack, their_stack, function, words):
    finding = cpu_finding(tmp_path, own_stack, their_stack)
    assert (finding.cause, finding.code and finding.code.function) == ("slow_code", function)
    assert words in finding.evidence and "diagnose" not in finding.next_step


def test_recursion_counts_once_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(sorted_runs, "STRIDE", 1)
    monkeypatch.setattr(sorted_runs, "CHUNK_ROWS", 3)
    assert "spends 9.3 ms a step in log" in cpu_finding(tmp_path, [LOG] * 5, [TRAINER]).evidence


def test_a_slow_loader_is_named_by_its_dataset(tmp_path):
    stack = ["torch/utils/data/dataloader.py(700): __next__", "data.py(8): __getitem__"]
    finding = cpu_finding(tmp_path, stack, stack, "load_us")
    assert (finding.cause, finding.code) == ("data_loading", Code("data.py", 8, "__getitem__"))


def test_a_method_of_another_object_on_each_rank_is_one_function(tmp_path):
    own, theirs = (f"<built-in method write of _io.FileIO object at 0x7f{rank}>" for rank in (2, 0))
    assert cpu_finding(tmp_path, [LOG, own], [LOG, theirs]).evidence.endswith(
        "(train.py:20); its peers spend 1.3 ms."
    )


def test_peers_with_no_stacks_are_no_baseline(tmp_path):
    assert cpu_finding(tmp_path, [LOG], []).code is None


@pytest.mark.parametrize(("stack", "is_suggested"), [([], True), ([LOG], False)])
def test_stacks_are_suggested_only_for_traces_without_them(tmp_path, stack, is_suggested):
    finding = cpu_finding(tmp_path, stack, stack, "sleep_us")
    assert finding.code is None and ("--stacks" in finding.next_step) == is_suggested


def test_another_thread_is_not_blamed(tmp_path):
    def add_thread(job):
        first_us = job[2][0]["ts"]
        job[2] += [
            span("python_function", "up.py(1): upload", first_us + 20_000 * n, 19_000, 9) for n in range(20)
        ]

    assert cpu_finding(tmp_path, [LOG], [TRAINER], change=add_thread).code.function == "log"


def gpu_findings(folder, python_calls):
    return Analyzed(
        GpuJob(num_ranks=4, python_calls=python_calls).write(folder / "traces"), folder
    ).analysis.findings


def test_a_wait_for_the_gpu_is_not_the_cause(tmp_path):
    """Only rank 2 reads its loss, which takes longer than its log. Its peers wait in another function."""
    peers = {rank: [(["train.py(60): sync"], "read")] for rank in range(4)}
    (finding,) = gpu_findings(tmp_path, peers | {2: [READ, ([LOG], 10_000)]})
    assert (finding.ranks, finding.code.function) == ([2], "log")


def test_what_idles_every_gpu_between_steps(tmp_path):
    (finding,) = gpu_findings(tmp_path, {rank: [READ, ([CALLBACK, LOG, SLEEP], 10_000)] for rank in range(4)})
    assert (finding.cause, finding.ranks, finding.code.function) == ("slow_code", [0, 1, 2, 3], "log")
    assert "the host is then in log (train.py:20), mostly in sleep()" in finding.evidence
