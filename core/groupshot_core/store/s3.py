"""A store in S3, or in anything that speaks its API. boto3's usual variables choose endpoint and keys."""

import base64
import contextlib
import functools
import hashlib
import math
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, cast

from boto3.exceptions import Boto3Error
from botocore.exceptions import BotoCoreError, ClientError, SSLError

from groupshot_core.errors import MissingObjectError, StoreError
from groupshot_core.store.base import PROBE_PREFIX, Entry, Fingerprint, Store, checked_key
from groupshot_core.store.grants import Grant, PartsGrant, PostGrant, PutGrant
from groupshot_core.store.s3_connection import S3Connection

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_MAX_PARTS = 32  # a node's grants must fit in one request to its agent
_MIN_PART_BYTES = 5 << 20
_WRONG_CHECKSUM = ("BadDigest", "XAmzContentChecksumMismatch")
_ADVICE = "Check GROUPSHOT_STORE, the bucket, AWS_ENDPOINT_URL and the credentials."
_TLS_ADVICE = "If a private CA signed the store's certificate, name its file in GROUPSHOT_STORE_CA_FILE."
_DENIED_ADVICE = f"{_ADVICE} If the bucket's policy demands encryption, set GROUPSHOT_STORE_ENCRYPTION."


def _checksum(data: bytes) -> str:
    return base64.b64encode(hashlib.sha256(data).digest()).decode()


def _code(error: ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


def _may_be_about_checksum(error: ClientError) -> bool:
    """Whether a server may have refused a write because it does not know S3's checksum header."""
    is_about_request = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode") in (400, 501)
    return _code(error) not in _WRONG_CHECKSUM and (
        is_about_request or _code(error) == "SignatureDoesNotMatch"
    )


class S3Store(Store):
    def __init__(
        self, client: "S3Client", bucket: str, prefix: str, connection: S3Connection | None = None
    ) -> None:
        self._client = client
        self._connection = connection or S3Connection(bucket, client)
        self._bucket = bucket
        self._prefix = f"{prefix}/" if prefix else ""
        self.uri = f"s3://{bucket}/{prefix}".rstrip("/")

    @classmethod
    def from_uri(cls, uri: str, **client_options: Any) -> "S3Store":
        bucket, _, prefix = uri.removeprefix("s3://").partition("/")
        try:
            connection = S3Connection(bucket, **client_options)
        except (BotoCoreError, ValueError) as error:
            raise StoreError(f"Cannot open {uri}: {error}.", _ADVICE) from error
        return cls(connection.client, bucket, prefix.strip("/"), connection)

    def _key(self, key: str) -> str:
        return self._prefix + checked_key(key)

    def child(self, prefix: str) -> "S3Store":
        return S3Store(self._client, self._bucket, self._key(prefix), self._connection)

    @contextlib.contextmanager
    def open(self, key: str) -> Iterator[IO[bytes]]:
        with self._explained("read", key):
            body = self._client.get_object(Bucket=self._bucket, Key=self._key(key))["Body"]
            with contextlib.closing(body):
                yield cast(IO[bytes], body)

    def read_start(self, key: str, size_bytes: int) -> bytes:
        # Closing a stream early would close its connection, and the next read would pay for a TLS handshake.
        with self._explained("read", key):
            span = f"bytes=0-{size_bytes - 1}"
            body = self._client.get_object(Bucket=self._bucket, Key=self._key(key), Range=span)["Body"]
            with contextlib.closing(body):
                return body.read()

    def exists(self, key: str) -> bool:
        try:
            with self._explained("read", key):
                self._client.head_object(Bucket=self._bucket, Key=self._key(key))
        except MissingObjectError:
            return False
        return True

    def write(self, key: str, data: bytes) -> None:
        with self._explained("write", key):
            self._put(key, data)

    def _put(self, key: str, data: bytes, **arguments: Any) -> None:
        connection = self._connection
        arguments |= {"Bucket": self._bucket, "Key": self._key(key), **connection.encryption_arguments}
        if connection.takes_checksums:
            try:
                self._client.put_object(Body=data, ChecksumSHA256=_checksum(data), **arguments)
                return
            except ClientError as error:
                if not _may_be_about_checksum(error):
                    raise
        self._client.put_object(Body=data, **arguments)
        connection.takes_checksums = False

    def write_file(self, key: str, path: Path) -> None:
        checksum = {"ChecksumAlgorithm": "SHA256"} if self.enforces_checksums else {}
        with self._explained("write", key):
            arguments = checksum | self._connection.encryption_arguments
            self._client.upload_file(str(path), self._bucket, self._key(key), arguments)

    def create(self, key: str, data: bytes) -> bool:
        try:
            with self._explained("write", key):
                self._put(key, data, IfNoneMatch="*")
        except StoreError as error:
            # After a lost reply the write may have happened, and boto3's retry then collides with it.
            # So neither a time-out nor a refusal says whose object is there: only reading it does.
            try:
                return self.read(key) == data
            except StoreError:
                raise error from None
        return True

    def delete(self, key: str) -> None:
        with self._explained("delete", key):
            self._client.delete_object(Bucket=self._bucket, Key=self._key(key))

    def entries(self, prefix: str = "") -> Iterator[Entry]:
        folder = f"{self._key(prefix)}/" if prefix else self._prefix
        with self._explained("list", prefix):
            for page in self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=folder
            ):
                for entry in page.get("Contents", []):
                    yield Entry(entry["Key"].removeprefix(self._prefix), entry["Size"], entry["LastModified"])

    def unfinished_uploads(self) -> Iterator[Entry]:
        with self._explained("list the unfinished uploads in", ""):
            # The whole bucket's: MinIO takes a prefix here for the name of one object.
            for page in self._client.get_paginator("list_multipart_uploads").paginate(Bucket=self._bucket):
                for upload in page.get("Uploads", []):
                    if upload["Key"].startswith(self._prefix):
                        key = upload["Key"].removeprefix(self._prefix)
                        yield Entry(key, 0, upload["Initiated"], upload["UploadId"])

    def abort_upload(self, upload: Entry) -> None:
        with self._explained("abort the upload of", upload.key):
            self._client.abort_multipart_upload(
                Bucket=self._bucket, Key=self._key(upload.key), UploadId=upload.upload_id
            )

    def folders(self, prefix: str) -> list[str]:
        folder = f"{self._key(prefix)}/" if prefix else self._prefix
        with self._explained("list", prefix):
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=folder, Delimiter="/"
            )
            found = [entry["Prefix"] for page in pages for entry in page.get("CommonPrefixes", [])]
        return [name.removeprefix(folder).rstrip("/") for name in found]

    def grant(self, lifetime_s: float) -> Grant:
        headers = self._connection.encryption_headers
        with self._explained("sign an upload to", ""):
            post = self._connection.signer.generate_presigned_post(
                self._bucket,
                self._prefix + "${filename}",  # boto3 turns this into a condition on the key's start
                Fields=dict(headers),
                Conditions=[
                    ["starts-with", "$x-amz-checksum-algorithm", ""],
                    ["starts-with", "$x-amz-checksum-sha256", ""],
                    *({name: value} for name, value in headers.items()),
                ],
                ExpiresIn=int(lifetime_s),
            )
        fields = {name: value for name, value in post["fields"].items() if name != "key"}
        return PostGrant(post["url"], fields, self._prefix, ca_pem=self._connection.ca_pem)

    def grant_by_key(self, keys: Iterable[str], lifetime_s: float) -> Grant:
        connection = self._connection
        urls = {
            key: self._sign("put_object", key, lifetime_s, **connection.encryption_arguments) for key in keys
        }
        return PutGrant(urls, connection.encryption_headers, ca_pem=connection.ca_pem)

    def begin_parts(self, key: str) -> str:
        with self._explained("write", key):
            return self._client.create_multipart_upload(
                Bucket=self._bucket, Key=self._key(key), **self._connection.encryption_arguments
            )["UploadId"]

    def grant_parts(self, key: str, upload_id: str, size_bytes: int, lifetime_s: float) -> PartsGrant:
        part_bytes = max(_MIN_PART_BYTES, math.ceil(size_bytes / _MAX_PARTS))
        part_urls = [
            self._sign("upload_part", key, lifetime_s, UploadId=upload_id, PartNumber=index + 1)
            for index in range(math.ceil(size_bytes / part_bytes))
        ]
        complete_url = self._sign("complete_multipart_upload", key, lifetime_s, UploadId=upload_id)
        return PartsGrant(part_bytes, part_urls, complete_url)

    def _sign(self, operation: str, key: str, lifetime_s: float, **arguments: Any) -> str:
        arguments |= {"Bucket": self._bucket, "Key": self._key(key)}
        with self._explained("sign an upload to", key):
            return self._connection.signer.generate_presigned_url(operation, arguments, int(lifetime_s))

    def confirmed_fingerprint(self, key: str) -> Fingerprint | None:
        if not self.enforces_checksums:
            return self.fingerprint(key)
        try:
            with self._explained("read", key):
                head = self._client.head_object(
                    Bucket=self._bucket, Key=self._key(key), ChecksumMode="ENABLED"
                )
        except MissingObjectError:
            return None
        checksum = head.get("ChecksumSHA256", "")
        # A multipart object's checksum is one of its parts' checksums, not of its bytes.
        of_whole_object = checksum and "-" not in checksum and head.get("ChecksumType") != "COMPOSITE"
        if of_whole_object:
            return Fingerprint(head["ContentLength"], base64.b64decode(checksum).hex())
        return self.fingerprint(key)

    @functools.cached_property
    def enforces_checksums(self) -> bool:
        """Whether the server refuses a wrong checksum. Some record whatever the uploader claims."""
        key = f"{PROBE_PREFIX}{secrets.token_hex(8)}"
        with self._explained("write", key):
            try:
                self._client.put_object(
                    Bucket=self._bucket,
                    Key=self._key(key),
                    Body=b"this",
                    ChecksumSHA256=_checksum(b"that"),
                    **self._connection.encryption_arguments,
                )
            except ClientError as error:
                return _code(error) in _WRONG_CHECKSUM
        self.delete(key)
        return False

    @contextlib.contextmanager
    def _explained(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except (ClientError, BotoCoreError, Boto3Error) as error:
            if isinstance(error, ClientError) and _code(error) in ("NoSuchKey", "404"):
                raise MissingObjectError(f"{self.uri_of(key)} is missing.") from error
            is_denied = verb == "write" and "AccessDenied" in str(error)
            advice = _TLS_ADVICE if isinstance(error, SSLError) else _DENIED_ADVICE if is_denied else _ADVICE
            raise StoreError(
                f"Cannot {verb} {self.uri_of(key)}: {str(error).rstrip('.')}.", advice
            ) from error
