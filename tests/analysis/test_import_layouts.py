"""Traces as people keep them: in profiler cycles, archives, several places and linked folders."""

import gzip
import io
import json
import shutil
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest

from tests.support.made_dumps import recorders, write_dumps
from tests.support.made_traces import ddp_job, span, trace_text, write_job


def trace(rank, last_step, world_size=2):
    steps = [] if last_step is None else [last_step - 1, last_step]
    events = [span("user_annotation", f"ProfilerStep#{step}", 100 * step, 90) for step in steps]
    return trace_text([*events, span("cpu_op", "aten::mm", 100 * (last_step or 1), 5)], rank, world_size)


def tensorboard_name(pid, second):
    return f"host_{pid}.{(1_790_000_000 + second) * 10**9 + pid}.pt.trace.json"


def torchtitan_files(*iterations):
    return {
        f"iteration_{step}/rank{rank}_trace.json.gz": gzip.compress(trace(rank, step - 1))
        for step in iterations
        for rank in range(2)
    }


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def write_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return path


def write_tar(path, files):
    """A value that is text is a link's target."""
    with tarfile.open(path, "w:gz") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            if isinstance(data, str):
                entry.type, entry.linkname, data = tarfile.SYMTYPE, data, b""
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return path


@pytest.fixture
def imported(cli):
    """Returns the names of the files that were taken, by rank, and the notes."""

    def run(*arguments, status=0):
        result = cli("import", *arguments, "--json")
        assert result.status == status, result.err
        notes = [target["notes"][0] for target in result.json["targets"] if target["trace"]]
        return [note.removeprefix("Imported from ")[:-1] for note in notes], " ".join(result.json["notes"])

    return run


@pytest.mark.parametrize("last", [None, b"", trace(1, 999)[:150]], ids=["absent", "empty", "truncated"])
def test_torchtitans_latest_whole_cycle_is_taken(tmp_path, imported, cli, last):
    files = torchtitan_files(20, 100, 1000) | {"iteration_1000/rank1_trace.json.gz": last}
    folder = write(tmp_path / "in", {name: data for name, data in files.items() if data is not None})
    names, notes = imported(folder)
    assert names == list(torchtitan_files(100))
    assert "cycle 2 of 3 (iteration_100), the latest whole one. The last lacks rank 1." in notes
    assert "Took profiler cycle 2 of 3" in cli("import", folder).out
    assert imported(folder, "--cycle", 1)[0] == list(torchtitan_files(20))
    assert imported(folder, "--cycle", 3, status=3)[0] == ["iteration_1000/rank0_trace.json.gz"]
    refused = cli("import", folder, "--cycle", 20)
    assert refused.status == 2 and "1 (iteration_20), 2 (iteration_100), 3 (iteration_1000)" in refused.err


def test_tensorboards_cycles_go_by_step_though_a_clock_is_off(tmp_path, imported):
    files = {tensorboard_name(7, step): trace(0, step) for step in (4, 9, 14)}
    files |= {tensorboard_name(8, step + 5): trace(1, step) for step in (4, 9)}
    files[tensorboard_name(8, 19)] = trace(1, 14)[:150]
    names, notes = imported(write(tmp_path / "in", files))
    assert names == [tensorboard_name(7, 9), tensorboard_name(8, 14)]
    assert "(steps 8-9)" in notes and f"of no known cycle: {tensorboard_name(8, 19)}" in notes


@pytest.mark.parametrize("last_step", [4, None], ids=["restarted", "no markers"])
def test_tensorboards_cycles_with_the_same_steps_go_by_time(tmp_path, imported, last_step):
    written = [(0, 10, 0), (0, 20, 60), (1, 21, 59), (0, 30, 120)]
    files = {tensorboard_name(pid, second): trace(rank, last_step) for rank, pid, second in written}
    assert imported(write(tmp_path / "in", files))[0] == [tensorboard_name(20, 60), tensorboard_name(21, 59)]


@pytest.mark.parametrize(
    "names", [["trace_5.json", "trace_10.json"], [tensorboard_name(7, 1), tensorboard_name(7, 2)]]
)
def test_the_cycles_of_a_script_that_is_not_distributed_are_not_ranks(tmp_path, imported, names):
    files = {name: trace(None, step) for name, step in zip(names, (4, 9), strict=True)}
    assert imported(write(tmp_path / "in", files))[0] == names[1:]


def test_two_runs_that_cannot_be_told_apart_are_refused(tmp_path, cli):
    files = {f"{run}/{name}": data for run in "ab" for name, data in torchtitan_files(10, 20).items()}
    refused = cli("import", write(tmp_path / "in", files))
    assert refused.status == 1 and "2 traces are of rank 0" in refused.err and "--match" in refused.err


@pytest.mark.parametrize(("pack", "name"), [(write_zip, "run 7.ZIP"), (write_tar, "run 7.tar.gz")])
def test_an_archive(tmp_path, imported, cli, monkeypatch, pack, name):
    monkeypatch.setattr(tempfile, "tempdir", str(write(tmp_path / "scratch", {"kept": b""})))
    files = {f"./{name}": data for name, data in torchtitan_files(10, 20).items()}
    archive = pack(tmp_path / name, files | {"__MACOSX/iteration_20/._rank0_trace.json.gz": b"\0\5"})
    names, notes = imported(archive)
    assert names == list(torchtitan_files(20)) and "MACOSX" not in notes
    assert imported(archive, "--match", "iteration_10/*")[0] == list(torchtitan_files(10))
    assert cli("status", "latest", "--json").json["job"] == "run 7"
    assert not list((tmp_path / "scratch").glob("groupshot-*"))

    archive.write_bytes(archive.read_bytes()[:300])
    refused = cli("import", archive)
    assert refused.status == 1 and f"Cannot unpack {archive}" in refused.err


@pytest.mark.parametrize(("pack", "name"), [(write_zip, "a.zip"), (write_tar, "a.tgz")])
def test_no_path_leaves_an_archive(tmp_path, imported, cli, pack, name):
    refused = cli("import", pack(tmp_path / name, {"../rank0.json": trace(0, 4, 1)}))
    assert refused.status == 1 and "a path that leaves it: ../rank0.json" in refused.err
    outside = tmp_path / "outside.json"
    assert len(imported(pack(tmp_path / name, {str(outside): trace(0, 4, 1)}))[0]) == 1
    assert not outside.exists()


def test_a_link_in_an_archive_is_not_followed(tmp_path, imported):
    outside = write(tmp_path / "outside", {"rank1.json": trace(1, 4)}) / "rank1.json"
    archive = write_tar(tmp_path / "a.tar.gz", {"rank0.json": trace(0, 4), "rank1.json": str(outside)})
    assert imported(archive, status=3)[0] == ["rank0.json"]


@pytest.mark.parametrize(
    ("limit", "value", "words"),
    [
        ("groupshot_core.traces.source._ALWAYS_ALLOWED_BYTES", 1000, "expands over 500 times"),
        ("groupshot_analysis.importing.archives.max_trace_bytes", lambda: 1000, "GROUPSHOT_MAX_TRACE_GB"),
        ("groupshot_analysis.importing.archives.MAX_MEMBERS", 1, "entries"),
    ],
)
def test_an_archive_over_a_limit_is_refused(tmp_path, cli, monkeypatch, limit, value, words):
    archive = write_zip(tmp_path / "a.zip", {"rank0.json": trace(0, 4, 1), "zeros.bin": bytes(4_000_000)})
    monkeypatch.setattr(limit, value)
    refused = cli("import", archive)
    assert refused.status == 1 and words in refused.err


def test_dumps_in_an_archive(tmp_path, cli):
    ranks = recorders(2)
    for recorder in ranks:
        recorder.call((0, 1))
    write_dumps(tmp_path / "dumps", ranks, prefix="rank_")
    archive = shutil.make_archive(tmp_path / "dumps", "gztar", tmp_path / "dumps")
    assert cli("import", archive, "--markdown").out.startswith("## Flight Recorder dumps of 2 of 2 ranks")


def test_a_trace_that_was_unpacked_beside_itself_counts_once(tmp_path, imported, cli):
    files = torchtitan_files(20)
    unpacked = "iteration_20/rank1_trace.json"
    folder = write(tmp_path / "run", files | {unpacked: trace(1, 19)})
    assert imported(folder)[0] == list(files)
    write(folder, {unpacked: trace(1, 19) + b"\n"})
    assert "2 traces are of rank 1" in cli("import", folder).err


def test_several_paths_make_one_capture(tmp_path, imported, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"a/t.json": trace(0, 4, 3), "b/t.json": trace(1, 4, 3)})
    write_zip(tmp_path / "c.zip", {"t.json": trace(2, 4, 3)})
    names, _ = imported("a", "b/t.json", "c.zip", "a/t.json", "./c.zip")
    assert names == ["a/t.json", "b/t.json", "c.zip/t.json"]


def test_linked_folders_are_read_once(tmp_path, imported):
    write(tmp_path, {"in/z/t.json": trace(0, 4), "node1/t.json": trace(1, 4), "other/t.json": trace(0, 4)})
    for name, target in {"latest": "z", "node1": "../node1", "loop": ".", "up": ".."}.items():
        (tmp_path / "in" / name).symlink_to(target)
    assert imported(tmp_path / "in")[0] == ["z/t.json", "node1/t.json"]


def renumbered(events, by_steps, by_us):
    def name_of(event):
        marker, _, number = event["name"].partition("ProfilerStep#")
        return f"ProfilerStep#{int(number) + by_steps}" if number else marker

    return [event | {"name": name_of(event), "ts": event["ts"] + by_us} for event in events]


@pytest.mark.parametrize(
    ("by_steps", "by_us", "note"),
    [(100, 0, "their step numbers differ"), (2, 0, "share only some"), (0, 60_000_000, "")],
)
def test_ranks_of_one_moment_are_compared(tmp_path, cli, by_steps, by_us, note):
    first, second = ddp_job(2, late=[1])
    folder = write_job(tmp_path / "in", [first, renumbered(second, by_steps, by_us)])
    result = cli("import", folder, "--json").json
    assert result["verdict"].startswith("Rank 1") and note in " ".join(result["notes"])


def test_ranks_of_different_steps_are_not_compared(tmp_path, cli):
    first, second = ddp_job(2, late=[1])
    result = cli(
        "import", write_job(tmp_path / "in", [first, renumbered(second, 100, 5_000_000)]), "--json"
    ).json
    assert result["verdict"].startswith("The traces are of different steps")
    assert "steps 0-11 on rank 0; steps 100-111 on rank 1" in result["verdict"]
    assert [finding for finding in result["findings"] if len(finding["ranks"]) == 1] == []
    assert [row["wait_us"] for row in cli("analyze", "latest", "--json").json["ranks"]] == [None, None]


@pytest.mark.parametrize("key", ["ts", "dur"])
@pytest.mark.parametrize("word", [b"NaN", b"-nan", b"Infinity", b'"NaN"'])
def test_a_time_that_is_no_number_costs_one_event(tmp_path, cli, key, word):
    events = [span("cpu_op", "aten::mm", 10 * index, 5) for index in range(1, 4)]
    events[1][key] = 777
    folder = write(tmp_path / "in", {"t.json": trace_text(events).replace(b"777", word)})
    result = cli("import", folder, "--json")
    assert result.status == 0 and "1 events with a missing or impossible time" in result.json["notes"][0]
    assert cli("sql", "latest", "SELECT count(*) AS n FROM events", "--json").json == [{"n": 2}]
    stored = Path(result.json["manifest_uri"]).with_name("traces") / "rank-0.json.gz"
    assert (
        len(json.loads(gzip.decompress(stored.read_bytes()), parse_constant=pytest.fail)["traceEvents"]) == 3
    )
