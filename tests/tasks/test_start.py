"""The start that all ranks are given: soon, and yet one that none of them has passed when it arrives."""

import time
from datetime import UTC, datetime

import pytest

from groupshot_core.formats.manifest import Snapshot
from groupshot_core.formats.request import parse_request
from groupshot_core.protocol.captures import Limits, Worker
from groupshot_tasks.stages.dispatch import choose_start
from tests.support.stand_in_worker import registration

NOW_NS = 1_800_000_000 * 10**9


@pytest.fixture(autouse=True)
def still_clock(monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: NOW_NS)


def start_of(workers, round_trip_s, **window):
    snapshot = Snapshot(
        capture_id="capture",
        created_at=datetime.now(UTC),
        job="job",
        job_uid="job",
        attempt="0",
        world_size=len(workers),
        request=parse_request({"job": "job", **window}),
        targets=[],
    )
    workers = [Worker(**registration(**facts)) for facts in workers]
    return choose_start(snapshot, workers, Limits(), round_trip_s)


def test_a_small_job_that_answers_quickly_starts_its_steps_within_a_second():
    start = start_of([{"num_steps": 100, "step_ms": 50}] * 4, round_trip_s=0.01, steps=5)
    assert 0 < (start.step - 100) * 0.05 <= 1


@pytest.mark.parametrize("round_trip_s", [0.01, 0.5, 3])
@pytest.mark.parametrize("step_ms", [1, 50, 20_000])
def test_the_first_step_is_still_ahead_of_a_rank_that_doubles_its_speed(step_ms, round_trip_s):
    workers = [{"num_steps": 100, "step_ms": 3 * step_ms}, {"num_steps": 140, "step_ms": step_ms}]
    start = start_of(workers, round_trip_s, steps=5)
    # The counts were one round trip old, and the dispatch takes another.
    assert start.step > 140 + 2 * round_trip_s / (step_ms / 2000)


@pytest.mark.parametrize(
    ("engine", "least_s", "most_s"), [("steps", 0.1, 0.5), ("kineto", 2, 2.6), ("dynolog", 6, 7.1)]
)
def test_a_timed_window_waits_only_as_long_as_the_slowest_engine_polls(engine, least_s, most_s):
    start = start_of([{"engines": ["steps"]}, {"engines": [engine]}], round_trip_s=0.01, seconds=1)
    assert least_s < (start.time_ns - NOW_NS) / 1e9 < most_s
