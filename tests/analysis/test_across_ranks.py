"""Who waits for whom, from collectives that are paired across ranks."""

import gzip
import io
import json

import msgspec
import pytest

from groupshot_analysis.export.sql import query
from groupshot_analysis.pipeline.analyze import analyze_capture
from groupshot_core.formats.layout import MANIFEST
from groupshot_core.formats.target import StoredFile
from groupshot_core.store import fingerprint_of
from tests.support.made_jobs import captured
from tests.support.made_traces import ALL_REDUCE, Analyzed, analyzed, ddp_job, span

SLOW_RANK, NUM_STEPS = 2, 16  # of support/profiled_job.py, which imports torch


def test_wait_and_transfer(tmp_path):
    found = analyzed(tmp_path, *ddp_job(late=[2], noise_us=1))
    assert [(row.wait_us, row.transfer_us) for row in found.analysis.ranks] == [
        (0 if rank == 2 else 12 * 20_000, 12 * 2000) for rank in range(4)
    ]
    assert found.sql("SELECT DISTINCT size_bytes, bandwidth_gb_s FROM collectives") == [(2_000_000, 1.0)]
    assert found.analysis.verdict.startswith("Rank 2: slow to compute, which costs 60% of step time.")
    assert (found.analysis.waited_for.num_late_steps, found.analysis.waited_for.share_pct) == (12, 60.3)


@pytest.mark.parametrize(
    ("cause", "findings"),
    [("compute", ["slow_compute"]), ("loading", ["data_loading"]), ("batch", ["work_imbalance"])],
)
def test_a_cause_is_named_from_traces_alone(tmp_path, cause, findings):
    analysis = analyzed(tmp_path, *ddp_job(late=[1], cause=cause)).analysis
    assert analysis.waited_for.ranks == [1]
    assert [finding.cause for finding in analysis.findings] == findings


def test_several_late_ranks(tmp_path):
    assert analyzed(tmp_path, *ddp_job(8, late=[4, 5])).analysis.waited_for.ranks == [4, 5]


@pytest.mark.parametrize(("num_ranks", "num_steps"), [(2, 4), (2, 30), (4, 3), (4, 30)])
def test_heavy_noise_names_nobody(tmp_path, num_ranks, num_steps):
    for seed in range(4):
        job = ddp_job(num_ranks, num_steps, noise_us=20_000, seed=seed)
        analysis = analyzed(tmp_path / str(seed), *job).analysis
        assert (analysis.waited_for, analysis.findings) == (None, [])
        assert analysis.verdict.startswith("No straggler found") and "A step takes" in analysis.verdict
        assert sum(part.share for part in analysis.breakdown) == pytest.approx(1)


@pytest.mark.parametrize("skew_us", [0, 7000, -3_000_000])
def test_windows_that_open_apart_on_clocks_that_disagree(tmp_path, skew_us):
    job = ddp_job(late=[3], num_steps=20, noise_us=4000, markers=False)
    truth = analyzed(tmp_path / "truth", *job).sql(
        "SELECT start_ns, wait_ns FROM collectives WHERE rank = 3 OR rank = 0"
    )
    job[3] = [{**event, "ts": event["ts"] + skew_us + 4_000_000} for event in job[3][20:]]
    job[:3] = [[{**event, "ts": event["ts"] + 4_000_000} for event in events[:-10]] for events in job[:3]]
    found = analyzed(tmp_path / "found", *job)
    assert found.analysis.waited_for.ranks == [3]
    assert found.analysis.ranks[3].clock_offset_ns - found.analysis.ranks[0].clock_offset_ns == skew_us * 1000
    paired = found.sql(
        "SELECT start_ns - 4000000000, wait_ns FROM collectives WHERE rank = 0 AND wait_ns IS NOT NULL"
    )
    assert len(paired) == 16 and set(paired) <= set(truth)


def in_group(events, name, ranks):
    described = {
        "Collective name": "allreduce",
        "Process Group Name": name,
        "Process Group Ranks": str(ranks),
    }
    return [
        {**event, "args": event["args"] | described} if event["name"] == ALL_REDUCE else event
        for event in events
    ]


def test_groups_are_judged_apart_and_never_guessed(tmp_path):
    quick, slow = ddp_job(2), ddp_job(2, late=[0, 1], delay_us=7000, seed=1)
    named = [in_group(events, "a", [0, 1]) for events in quick] + [
        in_group(events, "b", [2, 3]) for events in slow
    ]
    assert analyzed(tmp_path / "named", *named).analysis.verdict.startswith("No straggler found")
    unnamed = analyzed(tmp_path / "unnamed", *quick, *slow).analysis
    assert unnamed.verdict.startswith("Cannot tell who waits for whom")
    assert [row.wait_us for row in unnamed.ranks] == [None] * 4


def test_one_step_names_nobody(tmp_path):
    analysis = analyzed(tmp_path, *ddp_job(num_steps=1, late=[1])).analysis
    assert analysis.waited_for is None and "too few" in analysis.verdict


def test_the_flight_recorder_gives_sizes_groups_and_sequence_numbers(tmp_path):
    # Two buckets a step; the second waits for a thread. The trace misses the first and last steps.
    times = [100_000 * step + 2000 * bucket for step in range(1, 9) for bucket in range(2)]
    events = [
        span("user_annotation", "gloo:all_reduce", ts + 100 + 9000 * (index % 2), 5000)
        for index, ts in enumerate(times)
    ]
    entries = [
        {
            "profiling_name": "gloo:all_reduce",
            "time_created_ns": ts * 1000,
            "process_group": ["0", "default_pg"],
            "collective_seq_id": index + 1,
            "input_sizes": [[index + 1]],
            "input_dtypes": ["Float"],
        }
        for index, ts in enumerate(times)
    ]
    found = analyzed(tmp_path, events[3:-2])
    dump = gzip.compress(
        json.dumps({"format_version": 1, "gloo": {"entries": entries}, "nccl": None}).encode()
    )
    found.capture.write("recorder.json.gz", dump)
    file = StoredFile("recorder.json.gz", *fingerprint_of(io.BytesIO(dump)), "application/gzip")
    target = msgspec.structs.replace(found.manifest.targets[0], flight_recorder=file)
    found.capture.write_json(MANIFEST, msgspec.structs.replace(found.manifest, targets=[target]))
    analyze_capture(found.capture)
    rows = found.sql("SELECT process_group, sequence, size_bytes FROM collectives ORDER BY start_ns")
    assert rows == [("0", number, 4 * number) for number in range(4, 15)]


@pytest.mark.xdist_group("gloo_traces")
def test_a_real_job_with_a_slow_rank(gloo_traces, tmp_path):
    analysis = Analyzed(gloo_traces / "slow", tmp_path).analysis
    assert analysis.waited_for.ranks == [SLOW_RANK]
    code = analysis.findings[0].code
    assert (code.function, code.file.rpartition("/")[2]) == ("write_metrics", "profiled_job.py")
    assert f"unescaped quote ×{4 * NUM_STEPS}" in analysis.notes[-1]


@pytest.mark.xdist_group("gloo_traces")
def test_a_real_healthy_job(gloo_traces, tmp_path):
    found = Analyzed(gloo_traces / "healthy", tmp_path)
    assert (found.analysis.waited_for, found.analysis.findings) == (None, [])
    for row in found.analysis.ranks:
        assert (row.idle_us, row.compute_us, row.non_compute_us, row.kernel_us, row.overlap_pct) == (
            None,
        ) * 5
        assert row.num_steps == NUM_STEPS - 1
        assert 0 < row.cpu_compute_us < row.window_us and row.wait_us < row.communication_us
        assert row.peak_memory_bytes > 0
    flops = dict(found.sql("SELECT DISTINCT name, flops FROM operators WHERE name LIKE 'aten::convolution%'"))
    assert flops == dict.fromkeys(
        ["aten::convolution", "aten::convolution_backward"], 2 * 64 * 8 * 14 * 14 * 27
    )
    num_parameters = 8 * 28 + 256 * 1569 + 10 * 257
    assert found.sql("SELECT sum(size_bytes) FROM collectives WHERE rank = 0") == [
        (4 * num_parameters * NUM_STEPS,)
    ]


@pytest.mark.parametrize("name", [ALL_REDUCE, "ncclKernel_AllReduce_RING_LL_Sum_float", "rccl_main_Kernel"])
@pytest.mark.parametrize("source", ["trace", "recorder"])
def test_sequence_numbers_pair_what_order_would_not(tmp_path, name, source):
    job, dumps = ddp_job(2, late=[1], noise_us=4000), {}
    for rank, events in enumerate(job):
        kernels = [event for event in events if event["name"] == ALL_REDUCE]
        calls = [event for event in events if event["name"] == "nccl:all_reduce"]
        entry = {"profiling_name": "nccl:all_reduce", "process_group": ["dp", ""]}
        entries = [
            entry | {"time_created_ns": call["ts"] * 1000, "collective_seq_id": 100 + number}
            for number, call in enumerate(calls)
        ]
        dumps[rank] = {"nccl": {"entries": entries}} if source == "recorder" else {}
        for number, event in enumerate(kernels):
            event["name"] = name
            if source == "trace":
                event["args"] |= {
                    "Collective name": "allreduce",
                    "Process Group Name": "dp",
                    "Seq": 100 + number,
                }
        # CUPTI loses kernels: one in the middle, or where only the recorder numbers them, the first three.
        for lost in kernels[5:6] * rank if source == "trace" else kernels[: 3 * rank]:
            events.remove(lost)
    capture = captured(tmp_path, job, dumps=dumps)
    analysis = analyze_capture(capture)
    waited = "rank = 0 AND wait_ns > 15e6 AND process_group = 'dp'"
    text = f"SELECT sequence FROM collectives WHERE {waited} ORDER BY 1"
    with query(capture, analysis, text) as result:
        lost = {105} if source == "trace" else {100, 101, 102}
        assert [number for (number,) in result.rows] == sorted(set(range(100, 112)) - lost)
