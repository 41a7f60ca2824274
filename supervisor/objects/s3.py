"""An S3-compatible object store. No botocore or httpx exception leaves this file."""

import contextlib
import io
import random
import re
import secrets
import ssl
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from datetime import datetime
from functools import partial
from typing import Any
from urllib.parse import urlencode

import httpx2
import trio
from aiobotocore.session import get_session
from botocore.exceptions import BotoCoreError, ClientError
from botocore.httpsession import get_cert_path

from gateway_client.contract.errors import InputObjectMissing, ObjectStorageUnavailable
from gateway_client.filestore import leftovers
from gateway_client.s3 import refusals
from supervisor.objects.s3_client import ATTEMPTS, CONNECTIONS, BucketRegion, create_client
from supervisor.objects.settings import ObjectStorageSettings
from supervisor.objects.stalls import STALL_SECONDS, Slots, Stalled, fail_if_stalled
from supervisor.objects.store import CHUNK_BYTES, Sink, Source, copy, ping_key, probe

PART_BYTES = 8 * CHUNK_BYTES
_MAX_PARTS = 10_000
# A part is held whole so that it can be signed and sent again. This bounds them for the daemon.
_PARTS_IN_MEMORY = 6
_PARTS_OF_ONE_FILE = 3
_BLOCK_BYTES = 2**17
# A body that is in the network's buffers shows no progress. It gets time to drain at this rate,
# in whole seconds, so that a small file needs no task to watch the store.
_DRAIN_BYTES_PER_SECOND = 2**18
# For completing a large upload and for listing a large bucket.
_LONG_CALL_SECONDS = 600
# As much difference between clocks as S3 allows for any other request.
_URL_SECONDS = 900
_ARTIFACT_OR_GATEWAY_FILE = re.compile(r".*/(art|files/file)_[0-9a-f]{32}")
_ERROR_CODE = re.compile(rb"<Code>([\w.]{1,100})</Code>")

_Url = Callable[[], Awaitable[str]]
"""Called for each attempt, because the credentials and the region can change in between."""


class _Refused(ObjectStorageUnavailable):
    """The store answered, with a status below 500."""


class _Body(io.BytesIO):
    """aiobotocore sends a body by iterating over it, which for a plain BytesIO is line by line."""

    note_progress: Callable[[], None]

    def __iter__(self) -> Iterator[bytes]:
        while block := self.read(_BLOCK_BYTES):
            yield block
            self.note_progress()


class S3Store:
    """An ObjectStore. botocore sends the writes, and only signs the reads, which httpx sends.

    A call through botocore costs far more, which shows with many small inputs.
    """

    def __init__(self, client: Any, http: httpx2.AsyncClient, bucket: str, prefix: str) -> None:
        """`prefix` is where probe objects may be written."""
        self._client = client
        self._http = http
        self._bucket = bucket
        self._prefix = prefix
        self._region = BucketRegion(client)
        self._denies_missing_keys = False
        self._memory = Slots(_PARTS_IN_MEMORY)
        self._reads, self._writes = Slots(CONNECTIONS), Slots(CONNECTIONS)

    async def download(self, key: str, sink: Sink) -> None:
        async with self._get(key) as response:
            parts: list[bytes] = []
            async for part in response.aiter_raw():
                parts.append(part)
                if sum(map(len, parts)) >= CHUNK_BYTES:
                    chunk, parts = b"".join(parts), []
                    await sink(chunk)
            if parts:
                await sink(b"".join(parts))

    async def upload(self, key: str, size: int | None, source: Source) -> None:
        if size is None:
            first = await source(CHUNK_BYTES)
            size = len(first) if len(first) < CHUNK_BYTES else None
            source = _starting_with(first, source)
        if size is None or size > PART_BYTES:
            await self._upload_in_parts(key, size, source)
            return
        async with self._memory.hold() if size > CHUNK_BYTES else contextlib.nullcontext():
            body, length = await _gather(source, size)
            await self._call("put_object", length // _DRAIN_BYTES_PER_SECOND, body, Key=key)

    async def exists(self, key: str) -> bool:
        # A HEAD has no body, so its 404 does not tell a missing key from a missing bucket.
        with contextlib.suppress(InputObjectMissing):
            async with self._get(key):
                return True
        return False

    async def delete(self, key: str) -> None:
        await self._remove("delete_object", Key=key)

    async def sweep(self, prefix: str, now: datetime) -> None:
        for each in await self._list("list_multipart_uploads", "Uploads"):
            key, age = each["Key"], (now - each["Initiated"]).total_seconds()
            is_ours = key.startswith(prefix) or _ARTIFACT_OR_GATEWAY_FILE.fullmatch(key)
            if (is_ours or leftovers.lifetime_of(key)) and age > leftovers.ABANDONED_SECONDS:
                await self._remove("abort_multipart_upload", Key=key, UploadId=each["UploadId"])
        for start in (f"{prefix}.probe-", "health/probe-", leftovers.STAGED_PREFIX):
            for each in await self._list("list_objects_v2", "Contents", Prefix=start):
                lifetime = leftovers.lifetime_of(each["Key"])
                if lifetime and (now - each["LastModified"]).total_seconds() > lifetime:
                    await self.delete(each["Key"])

    async def anonymous_rights(self, prefix: str) -> list[str]:
        """Which of `list`, `read` and `write` need no credentials under `prefix`.

        An empty list means that the store refused all three. If it leaves one unanswered and no
        right was found, this raises ObjectStorageUnavailable. `read` can be seen only where our
        own keys may write an object to read.
        """
        key, rights = f"{prefix}.probe-{secrets.token_hex(8)}", list[str]()
        query = urlencode({"list-type": 2, "max-keys": 1, "prefix": prefix})

        async def bucket_url() -> str:
            return f"{(await self._signed_url('head_bucket')).split('?')[0]}?{query}"

        async def object_url() -> str:
            return (await self._signed_url("get_object", Key=key)).split("?")[0]

        async def attempt(right: str, method: str, url: _Url) -> None:
            async with self._request(method, url) as response:
                if response.is_success:
                    rights.append(right)

        try:
            await attempt("list", "GET", bucket_url)
            with contextlib.suppress(_Refused):
                await self._call("put_object", Key=key, Body=b"")
            await attempt("read", "GET", object_url)
            await attempt("write", "PUT", object_url)
            with contextlib.suppress(_Refused):
                await self.delete(key)
        except ObjectStorageUnavailable:
            if not rights:
                raise
        return rights

    async def _call(
        self, operation: str, grace_seconds: float = 0, body: _Body | None = None, **arguments: Any
    ) -> Any:
        """One call through botocore, with its retries. It frees `body`."""
        async with self._writes.hold(), fail_if_stalled(self._ping, grace_seconds) as note_progress:
            if body:
                body.note_progress, arguments["Body"] = note_progress, body
            with _as_outage(), body or contextlib.nullcontext():
                return await getattr(self._client, operation)(Bucket=self._bucket, **arguments)

    async def _remove(self, operation: str, **arguments: Any) -> None:
        try:
            await self._call(operation, **arguments)
        except _Refused as error:
            if refusals.code_of(error.__cause__) not in refusals.ALREADY_GONE:
                raise

    async def _list(self, operation: str, field: str, **query: str) -> list[Any]:
        pages = self._client.get_paginator(operation).paginate(Bucket=self._bucket, **query)
        async with self._writes.hold(), fail_if_stalled(self._ping, _LONG_CALL_SECONDS):
            with _as_outage():
                return [each async for page in pages for each in page.get(field, ())]

    async def _ping(self) -> None:
        """Any answer will do, even a refusal. It waits for no slot."""
        with _as_outage():
            await self._http.head(await self._signed_url("head_bucket"))

    async def _signed_url(self, operation: str, **target: str) -> str:
        with _as_outage():
            target["Bucket"] = self._bucket
            return str(await self._client.generate_presigned_url(operation, target, _URL_SECONDS))

    @contextlib.asynccontextmanager
    async def _get(self, key: str) -> AsyncIterator[httpx2.Response]:
        url = partial(self._signed_url, "get_object", Key=key)
        async with self._request("GET", url) as response:
            if response.status_code == 200:
                yield response
                return
        status = _status_of(response)
        if status.endswith(" NoSuchKey"):
            self._denies_missing_keys = False
        elif not status.endswith(" AccessDenied") or await self._is_stored(key):
            raise _Refused(f"the object store failed to give {key}: {status}")
        raise InputObjectMissing(f"there is no object {key}")

    async def _is_stored(self, key: str) -> bool:
        """For a key that was denied. Raises InputObjectMissing if the store will not say."""
        if key.startswith(f"{self._prefix}.probe-"):
            return True
        if not (self._denies_missing_keys and key == ping_key(self._prefix)):
            with contextlib.suppress(_Refused):
                listed = await self._call("list_objects_v2", Prefix=key, MaxKeys=1)
                return any(each["Key"] == key for each in listed.get("Contents", ()))
            # Credentials that have lost every right must not make stored results look missing.
            await probe(self, self._prefix)
            self._denies_missing_keys = True
        raise InputObjectMissing(f"{key} {refusals.MISSING_OR_DENIED}")

    @contextlib.asynccontextmanager
    async def _request(self, method: str, url: _Url) -> AsyncIterator[httpx2.Response]:
        """The body of a 200 is left for the block to read, under httpx's timeout for each read."""
        async with self._reads.hold():
            with _as_outage():
                async with fail_if_stalled(self._ping):
                    response = await self._send_with_retries(method, url)
                try:
                    yield response
                finally:
                    with trio.move_on_after(1, shield=True):
                        await response.aclose()

    async def _send_with_retries(self, method: str, url: _Url) -> httpx2.Response:
        """A store may reset an idle connection just as it is reused, so one failure is normal."""
        extensions, region = {"timeout": self._http.timeout.as_dict()}, self._region.name
        for attempt in range(ATTEMPTS):
            if attempt and region == self._region.name:
                await trio.sleep(random.uniform(0, 2 ** (attempt - 1)))
            region = self._region.name
            request = httpx2.Request(method, await url(), extensions=extensions)
            try:
                response = await self._http.send(request, stream=True)
                if response.status_code == 200:
                    return response
                await response.aread()
                self._region.learn(response)
                fault = _status_of(response)
                if region != self._region.name:
                    continue
                if response.status_code in {301, 307} and "x-amz-bucket-region" in response.headers:
                    raise ObjectStorageUnavailable(refusals.wrong_region(region))
                if response.status_code < 500 and response.status_code != 429:
                    return response
            except httpx2.TransportError as error:
                fault = repr(error)
        raise ObjectStorageUnavailable(
            f"the object store failed to {method} {request.url.path}: {fault}"
        )

    async def _upload_in_parts(self, key: str, size: int | None, source: Source) -> None:
        started = await self._call("create_multipart_upload", Key=key)
        upload = {"Key": key, "UploadId": started["UploadId"]}
        part_bytes = max(PART_BYTES, -(-(size or 0) // _MAX_PARTS))
        remaining = sys.maxsize if size is None else size
        sending = trio.Semaphore(_PARTS_OF_ONE_FILE)
        parts: list[dict[str, Any]] = []

        async def send_part(task_status: trio.TaskStatus) -> None:
            """The next part begins once this one is read, so a slow source holds one buffer."""
            nonlocal remaining
            async with sending, self._memory.hold():
                wanted = min(part_bytes, remaining)
                body, length = await _gather(source, wanted)
                remaining = remaining - length if length == wanted else 0
                task_status.started()
                if length:
                    part: dict[str, Any] = {"PartNumber": len(parts) + 1}
                    parts.append(part)
                    grace = length // _DRAIN_BYTES_PER_SECOND
                    sent = await self._call("upload_part", grace, body, **upload, **part)
                    part["ETag"] = sent["ETag"]

        try:
            try:
                async with trio.open_nursery() as nursery:
                    while remaining:
                        await nursery.start(send_part)
            except ExceptionGroup as group:
                raise group.exceptions[0] from group.exceptions[0].__cause__
            done = {"MultipartUpload": {"Parts": parts}, **upload}
            await self._call("complete_multipart_upload", _LONG_CALL_SECONDS, **done)
        except BaseException as error:
            # A store that hangs must not delay the caller for long. The sweep removes what is left.
            is_urgent = isinstance(error, Stalled) or not isinstance(error, Exception)
            with trio.move_on_after(1 if is_urgent else 3, shield=True):
                with contextlib.suppress(ObjectStorageUnavailable):
                    await self._call("abort_multipart_upload", **upload)
            raise


@contextlib.asynccontextmanager
async def open_s3(settings: ObjectStorageSettings) -> AsyncIterator[S3Store]:
    """Build the clients. Nothing is sent yet."""
    assert settings.bucket
    session = get_session()
    async with contextlib.AsyncExitStack() as stack:
        try:
            client = await stack.enter_async_context(create_client(session, settings))
            authorities = session.get_config_variable("ca_bundle") or get_cert_path(True)
            http = httpx2.AsyncClient(
                verify=ssl.create_default_context(cafile=authorities),
                timeout=httpx2.Timeout(STALL_SECONDS, connect=5),
                limits=httpx2.Limits(max_connections=None, max_keepalive_connections=CONNECTIONS),
            )
        except (ValueError, OSError, BotoCoreError) as error:
            raise ObjectStorageUnavailable(f"object_storage: {error}") from error
        await stack.enter_async_context(http)
        yield S3Store(client, http, settings.bucket, settings.artifact_prefix)


async def _gather(source: Source, size: int) -> tuple[_Body, int]:
    body = _Body()

    async def write(chunk: bytes) -> None:
        body.write(chunk)

    length = await copy(source, size, write)
    body.seek(0)
    return body, length


def _starting_with(first: bytes, source: Source) -> Source:
    """Puts back a chunk that was read ahead."""
    waiting = [first]

    async def resumed(size: int) -> bytes:
        return waiting.pop() if waiting else await source(size)

    return resumed


def _status_of(response: httpx2.Response) -> str:
    """Such as "403 AccessDenied"."""
    found = _ERROR_CODE.search(response.content)
    return f"{response.status_code} {found[1].decode() if found else ''}"


@contextlib.contextmanager
def _as_outage() -> Iterator[None]:
    try:
        yield
    except httpx2.ReadTimeout:
        raise Stalled from None
    except (BotoCoreError, ClientError, httpx2.HTTPError) as error:
        answer = error.response["ResponseMetadata"] if isinstance(error, ClientError) else {}
        kind = _Refused if answer.get("HTTPStatusCode", 500) < 500 else ObjectStorageUnavailable
        raise kind(refusals.describe(error)) from error
