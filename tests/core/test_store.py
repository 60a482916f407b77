"""One suite for every store."""

import hashlib
import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from groupshot_agent.upload import send_object
from msgspec.structs import replace

from groupshot_core.errors import MissingObjectError, StoreError
from groupshot_core.formats.manifest import Manifest
from groupshot_core.store import open_store
from tests.support.minio import running_minio


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.s3)])
def store(request, tmp_path):
    return open_store(request.getfixturevalue("s3_uri") if request.param == "s3" else str(tmp_path / "store"))


def upload(grant, key, data, sha256=None):
    send_object(grant, key, io.BytesIO(data), sha256 or hashlib.sha256(data).hexdigest(), threading.Event())


def test_what_is_written_is_read_listed_and_deleted(store):
    for key in ("a/1", "a/b/2", "ab/ü +%20"):
        store.write(key, key.encode())
    assert open_store(store.child("a").uri).read("b/2") == b"a/b/2"
    assert store.read("ab/ü +%20") == "ab/ü +%20".encode()
    assert sorted(store.keys("a")) == ["a/1", "a/b/2"]
    assert (store.folders("a"), store.folders("nothing")) == (["b"], [])
    assert (store.read_start("a/b/2", 3), store.read_start("a/b/2", 99)) == (b"a/b", b"a/b/2")
    store.delete("a/1")
    store.delete("a/1")
    assert not store.exists("a/1") and store.fingerprint("a/1") is store.confirmed_fingerprint("a/1") is None
    with pytest.raises(MissingObjectError, match="a/1"):
        store.read("a/1")


def test_one_of_many_creators_wins(store):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda index: store.create("once", b"%d" % index), range(8)))
    assert won.count(True) == 1 and store.read("once") == b"%d" % won.index(True)
    assert store.check_writable() and list(store.keys()) == ["once"]


def test_a_large_file_is_fingerprinted_by_its_bytes(store, tmp_path):
    data = os.urandom(9 << 20)  # large enough for a multipart upload, whose checksum is not of the bytes
    (tmp_path / "file").write_bytes(data)
    store.write_file("large", tmp_path / "file")
    assert store.confirmed_fingerprint("large") == (len(data), hashlib.sha256(data).hexdigest())


def test_an_agent_writes_through_a_grant(store):
    data = os.urandom(3 << 20)
    upload(store.child("capture").grant(60), "traces/t", data)
    assert store.confirmed_fingerprint("capture/traces/t") == (len(data), hashlib.sha256(data).hexdigest())


@pytest.mark.parametrize("key", ["../up", "/etc/hostname", "a//b", ""])
def test_a_key_cannot_leave_the_store(store, key):
    with pytest.raises(StoreError, match="not a path inside"):
        store.read(key)


@pytest.mark.parametrize(("text", "advice"), [(b'{"format_version": 2}', "upgrade"), (b"{", "damaged")])
def test_an_unreadable_manifest_says_what_to_do(store, text, advice):
    store.write("manifest.json", text)
    with pytest.raises(StoreError, match=advice):
        store.read_json("manifest.json", Manifest)


@pytest.mark.s3
def test_a_grant_is_signed_for_the_buckets_region(tmp_path, monkeypatch):
    with running_minio(tmp_path, region="eu-west-2") as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        client = open_store("s3://far")._client
        client.create_bucket(Bucket="far", CreateBucketConfiguration={"LocationConstraint": "eu-west-2"})
        monkeypatch.delenv("AWS_DEFAULT_REGION")
        store = open_store("s3://far/groupshot")
        grant = store.child("capture").grant(60)
        upload(grant, "t", b"data")
        assert "/eu-west-2/" in grant.fields["x-amz-credential"] and store.read("capture/t") == b"data"


@pytest.mark.s3
class TestS3:
    @pytest.fixture
    def store(self, s3_uri):
        return open_store(s3_uri)

    def test_a_grant_holds_to_its_prefix_and_to_the_checksum(self, store):
        grant = store.child("capture").grant(60)
        with pytest.raises(StoreError, match="403"):
            upload(replace(grant, key_prefix="some/prefix/capture-2/"), "t", b"data")
        with pytest.raises(StoreError, match="400"):
            upload(grant, "t", b"data", sha256="0" * 64)
        assert list(store.keys()) == []

    def test_a_recorded_checksum_is_believed_only_where_checksums_are_enforced(self, store):
        store.write("t", b"data")
        reads = []
        store._client.meta.events.register("before-call.s3.GetObject", lambda **_: reads.append(1))
        trusted = store.confirmed_fingerprint("t")
        assert store.enforces_checksums and not reads
        store.enforces_checksums = False
        assert store.confirmed_fingerprint("t") == trusted and reads

    def test_a_create_whose_reply_was_lost_is_read_back(self, store):
        from botocore.exceptions import ReadTimeoutError

        def lose_reply(**_):
            raise ReadTimeoutError(endpoint_url="the store")

        store._client.meta.events.register("after-call.s3.PutObject", lose_reply)
        assert store.create("once", b"mine") and not store.create("once", b"theirs")

    def test_a_create_that_met_a_conflict_is_sent_again(self, store):
        from botocore.awsrequest import AWSResponse

        conflict = Mock(stream=lambda: [b"<Error><Code>ConditionalRequestConflict</Code></Error>"])
        replies = iter([AWSResponse("", 409, {}, conflict)])
        store._client.meta.events.register("before-send.s3.PutObject", lambda **_: next(replies, None))
        assert store.create("once", b"mine") and store.read("once") == b"mine"

    def test_listing_goes_past_one_page(self, store):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda index: store.write(f"many/{index}/x", b""), range(1005)))
        assert len(store.folders("many")) == len(list(store.keys("many"))) == 1005
