"""Passes a large file between a caller and a sandbox, a part at a time.

The next part is taken only when the last has been delivered, so the slower side sets the pace.
"""

import contextlib
import secrets
from collections.abc import Awaitable, Callable, Mapping

import trio

from gateway_client.contract import errors, files
from runtime import operations
from runtime.operations import AnswerT, FileFacts, Operation
from supervisor.environments.digest import Digest
from supervisor.environments.environment import Environment
from supervisor.environments.keys import once
from supervisor.environments.sizes import require_at_most

PART_BYTES = 2**20


class FileStreams:
    def __init__(self, environment: Environment, max_bytes: int) -> None:
        self._environment = environment
        self._max_bytes = max_bytes

    async def upload(
        self, request: files.StreamUploadRequest, receive: Callable[[int], Awaitable[bytes]]
    ) -> files.UploadFileResponse:
        """`receive(n)` gives n bytes or a few more, and fewer only at the end."""
        require_at_most("size", request.size, self._max_bytes)
        asked = {"path": request.remote_path, "size": request.size}
        upload, digest = {"upload": secrets.token_hex(8)}, Digest()
        try:
            # The empty first part finds a bad path or a lack of room before any content is read.
            await self._ask(operations.WRITE_PART, asked | upload | {"offset": 0})
            while part := await receive(PART_BYTES):
                position = {"offset": digest.size}
                await digest.add(part)
                if digest.size > request.size:
                    raise errors.ChecksumMismatch(f"size: the body is longer than {request.size}")
                await self._ask(operations.WRITE_PART, asked | upload | position, part)
            if (digest.size, digest.sha256) != (request.size, request.sha256):
                raise errors.ChecksumMismatch(
                    f"sha256: the body has {digest.size} bytes, and their hash is {digest.sha256}"
                )
            key = await once(
                request.idempotency_key, operations.FINISH_UPLOAD, asked, request.sha256.encode()
            )
            await self._ask(operations.FINISH_UPLOAD, asked | upload | key)
        finally:
            with trio.move_on_after(2, shield=True), contextlib.suppress(errors.ExecServiceError):
                await self._ask(operations.DROP_UPLOAD, upload)
        return files.UploadFileResponse(size=digest.size, sha256=digest.sha256)

    async def describe(self, request: files.StreamDownloadRequest) -> FileFacts:
        limit = min(self._max_bytes, request.max_bytes or self._max_bytes)
        arguments = {"path": request.remote_path, "max_bytes": limit}
        facts, _ = await self._ask(operations.DESCRIBE, arguments)
        require_at_most(request.remote_path, facts.size, limit)
        return facts

    async def download(
        self, path: str, size: int, send: Callable[[bytes], Awaitable[None]]
    ) -> None:
        for offset in range(0, size, PART_BYTES):
            wanted = min(PART_BYTES, size - offset)
            arguments = {"path": path, "offset": offset, "size": wanted}
            _, part = await self._ask(operations.READ_PART, arguments)
            if len(part) != wanted:
                raise errors.ChecksumMismatch(f"{path} changed while it was read")
            await send(part)

    async def _ask(
        self, operation: Operation[AnswerT], arguments: Mapping[str, object], data: bytes = b""
    ) -> tuple[AnswerT, bytes]:
        return await self._environment.call(
            lambda tools: tools.sandbox.ask(operation, arguments, data)
        )
