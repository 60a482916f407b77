"""`verify` on stored traces, and what later readers of the manifest make of its verdict."""

import gzip
import hashlib
import json
import logging
import random
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from groupshot_core.formats.layout import MANIFEST, QUALITY, SNAPSHOT, capture_in, new_capture_id
from groupshot_core.formats.manifest import Snapshot
from groupshot_core.formats.request import Request
from groupshot_core.formats.target import State, StoredFile, Target, Window
from groupshot_core.store import open_store
from groupshot_tasks import stages
from groupshot_tasks.catalog import stage_records
from tests.support.made_traces import ddp_job, span, trace_text


def collected_capture(store, starts_s, headers=None, more_events=()):
    """A capture of 3 s whose ranks have all delivered. `headers` changes what some ranks' traces say."""
    capture_id = new_capture_id(datetime.now(UTC))
    capture, frozen, delivered = capture_in(store, capture_id), [], []
    for rank, (start_s, events) in enumerate(zip(starts_s, ddp_job(len(starts_s)), strict=True)):
        target = Target(
            target_id=f"rank-{rank}", rank=rank, worker_id=f"worker-{rank}", attempt="a", activities=["cpu"]
        )
        header = {
            "distributedInfo": {"rank": rank, "world_size": len(starts_s)},
            "groupshot": {"capture_id": capture_id, "worker_id": target.worker_id},
        } | (headers or {}).get(rank, {})
        key, text = (
            f"traces/rank-{rank}.json.gz",
            json.dumps(header | json.loads(trace_text([*events, *more_events]))),
        )
        capture.write(key, packed := gzip.compress(text.encode()))
        frozen.append(target)
        delivered.append(
            replace(
                target,
                state=State.DELIVERED,
                trace=StoredFile(key, len(packed), hashlib.sha256(packed).hexdigest(), "application/gzip"),
                window=Window(round(start_s * 1e9), round((start_s + 3) * 1e9)),
                event_counts={"cpu_op": len(events)},
                recorded=["cpu"],
            )
        )
    snapshot = Snapshot(
        capture_id=capture_id,
        created_at=datetime.now(UTC),
        job="job",
        job_uid="uid",
        attempt="a",
        world_size=len(starts_s),
        request=Request(job="job", seconds=3),
        targets=frozen,
    )
    capture.write_json(SNAPSHOT, snapshot)
    stage_records.create_targets(capture, stage_records.COLLECTED, delivered)
    return capture


def reasons(manifest):
    return [target.reason for target in manifest.targets]


def test_the_ranks_that_verify_passed_are_not_judged_again_among_themselves(home, cli):
    capture = collected_capture(home.store, [0, 0, 0.4, 1.6, 2.0])
    manifest = stages.manifest(capture, home.fleet)
    assert reasons(manifest) == [None, None, None, None, "window_missed"]
    capture.delete(QUALITY)  # the manifest alone must be enough

    assert cli("check", "latest", "--json").json["ok"]
    assert [row["rank"] for row in cli("analyze", "latest", "--json").json["ranks"]] == [0, 1, 2, 3]

    moved = replace(manifest.targets[1], window=Window(9 * 10**9, 12 * 10**9))
    capture.write_json(
        MANIFEST, replace(manifest, targets=[manifest.targets[0], moved, *manifest.targets[2:]])
    )
    assert "window: rank-1 covers 0%" in cli("analyze", "latest").err


@pytest.mark.parametrize("use_great_expectations", [False, True])
@pytest.mark.parametrize(
    ("header", "detail"),
    [
        ({"distributedInfo": {"rank": 0}}, "has a trace of rank 0, not 1"),
        ({"groupshot": {"capture_id": "earlier", "worker_id": "worker-1"}}, "has a trace of capture earlier"),
        ({"groupshot": None}, "has a trace of capture unknown"),
    ],
)
def test_identity_is_read_from_the_stored_trace(home, use_great_expectations, header, detail):
    capture = collected_capture(home.store, [0, 0], headers={1: header})
    _, impostor = targets = stages.verify(capture, use_great_expectations)
    assert [target.reason for target in targets] == [None, "wrong_identity"] and detail in impostor.detail
    assert bool(json.loads(capture.read(QUALITY))["great_expectations"]) == use_great_expectations


def incompressible_text(size_bytes):
    return random.Random(0).randbytes(size_bytes).hex()


def test_identity_is_read_from_a_very_long_header(home):
    capture = collected_capture(home.store, [0, 0], headers={1: {"notes": incompressible_text(200_000)}})
    assert [target.reason for target in stages.verify(capture)] == [None, None]


@pytest.mark.s3
def test_reading_the_identities_of_large_traces_drops_no_connection(s3_uri, caplog):
    names = [incompressible_text(20_000)[index:] for index in range(10)]
    events = [span("cpu_op", name, 0, 1) for name in names]
    capture = collected_capture(open_store(s3_uri), [0] * 48, more_events=events)
    with caplog.at_level(logging.DEBUG, "urllib3.connectionpool"):
        assert not any(target.reason for target in stages.verify(capture))
    messages = [record.getMessage() for record in caplog.records]
    assert sum("GET" in message and "/traces/" in message for message in messages) == 48
    assert sum(message.startswith(("Starting new", "Resetting dropped")) for message in messages) <= 18


def test_check_says_what_it_did_not_run(home, cli):
    stages.manifest(collected_capture(home.store, [0, 0]), home.fleet)
    lines = cli("check", "latest").out.splitlines()
    assert [line.split()[2] for line in lines if line.startswith("not run")] == ["flight_recorder", "records"]
    assert any(line.split()[:2] == ["ok", "identity"] for line in lines)
