"""What a store must do. Keys are relative, `/`-separated, and cannot leave the store."""

import abc
import hashlib
import secrets
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from datetime import datetime
from pathlib import Path
from typing import IO, NamedTuple, TypeVar

import msgspec

from groupshot_core.errors import MissingObjectError, StoreError
from groupshot_core.store.grants import Grant, PartsGrant

T = TypeVar("T")
BLOCK_BYTES = 1 << 20
PROBE_PREFIX = ".probe-"


class Fingerprint(NamedTuple):
    size: int
    sha256: str


class Entry(NamedTuple):
    key: str
    size: int
    modified: datetime
    upload_id: str = ""  # of an unfinished upload to S3


def fingerprint_of(stream: IO[bytes]) -> Fingerprint:
    digest, size = hashlib.sha256(), 0
    while block := stream.read(BLOCK_BYTES):
        digest.update(block)
        size += len(block)
    return Fingerprint(size, digest.hexdigest())


def checked_key(key: str) -> str:
    """Returns the key, unless it leaves the store. A manifest may have been edited or made elsewhere."""
    if "\0" in key or any(part in ("", ".", "..") for part in key.split("/")):
        raise StoreError(f"{key!r} is not a path inside the capture.", "Restore the manifest that names it.")
    return key


def encode_json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n"


class Store(abc.ABC):
    """A tree of objects. Every write is atomic, and failures raise `StoreError`."""

    uri: str
    per_namespace = False  # it holds a whole store for each Kubernetes namespace

    @abc.abstractmethod
    def child(self, prefix: str) -> "Store": ...

    @abc.abstractmethod
    def open(self, key: str) -> AbstractContextManager[IO[bytes]]:
        """Opens a stream to read from front to back. Raises `MissingObjectError`."""

    @abc.abstractmethod
    def exists(self, key: str) -> bool: ...

    @abc.abstractmethod
    def write(self, key: str, data: bytes) -> None: ...

    @abc.abstractmethod
    def write_file(self, key: str, path: Path) -> None: ...

    @abc.abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Writes unless the key exists. Returns False if another writer's object is there."""

    @abc.abstractmethod
    def delete(self, key: str) -> None: ...

    @abc.abstractmethod
    def entries(self, prefix: str = "") -> Iterator[Entry]:
        """Yields every object under the folder `prefix`."""

    @abc.abstractmethod
    def unfinished_uploads(self) -> Iterator[Entry]:
        """Yields the writes that began and did not end. They take up space, and no listing shows them."""

    @abc.abstractmethod
    def abort_upload(self, upload: Entry) -> None: ...

    @abc.abstractmethod
    def folders(self, prefix: str) -> list[str]:
        """Returns the names of the folders directly under `prefix`, which may be empty."""

    @abc.abstractmethod
    def grant(self, lifetime_s: float) -> Grant:
        """Returns permission for an agent, which has no keys, to write under this prefix alone."""

    def read_start(self, key: str, size_bytes: int) -> bytes:
        """Returns this many of the first bytes of an object that is not empty, or all if it is smaller."""
        with self.open(key) as stream:
            return stream.read(size_bytes)

    def grant_by_key(self, keys: Iterable[str], lifetime_s: float) -> Grant:
        """Returns permission to write these keys, for a server that refuses `grant`'s kind."""
        return self.grant(lifetime_s)

    def begin_parts(self, key: str) -> str:
        """Begins an upload in parts, and returns its id. Only S3, which limits a request, needs them."""
        raise StoreError(f"{self.uri} takes no upload in parts.")

    def grant_parts(self, key: str, upload_id: str, size_bytes: int, lifetime_s: float) -> PartsGrant:
        raise StoreError(f"{self.uri} takes no upload in parts.")

    def keys(self, prefix: str = "") -> Iterator[str]:
        return (entry.key for entry in self.entries(prefix))

    def local_path(self, key: str) -> Path | None:
        """Returns the path at which the object can be read in place, if there is one."""
        return None

    def uri_of(self, key: str) -> str:
        return f"{self.uri}/{key}"

    def read(self, key: str) -> bytes:
        with self.open(key) as stream:
            return stream.read()

    def fingerprint(self, key: str) -> Fingerprint | None:
        """Reads the object back, and returns its size and checksum, or None if it is missing."""
        try:
            with self.open(key) as stream:
                return fingerprint_of(stream)
        except MissingObjectError:
            return None

    def confirmed_fingerprint(self, key: str) -> Fingerprint | None:
        """Returns the fingerprint. A store that enforces checksums may answer without a read."""
        return self.fingerprint(key)

    def read_json(self, key: str, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(self.read(key), type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            if "format_version" in str(error):
                next_step = "It has a format that this Groupshot does not know: upgrade Groupshot."
            else:
                next_step = "It is damaged or was not written by Groupshot: restore it from a copy."
            raise StoreError(f"Cannot read {self.uri_of(key)}: {error}.", next_step) from error

    def read_json_if_present(self, key: str, kind: type[T]) -> T | None:
        try:
            return self.read_json(key, kind)
        except MissingObjectError:
            return None

    def write_json(self, key: str, value: object) -> None:
        self.write(key, encode_json(value))

    def create_json(self, key: str, value: T) -> T:
        """Creates the object if it is absent, and returns whichever value is now stored."""
        return value if self.create(key, encode_json(value)) else self.read_json(key, type(value))

    def check_writable(self) -> bool:
        """Raises unless a write works. Returns whether create-if-absent is honoured too."""
        key = f"{PROBE_PREFIX}{secrets.token_hex(8)}"
        self.create(key, b"first")
        try:
            return not self.create(key, b"second")
        finally:
            self.delete(key)
