"""Copies input objects into a sandbox that has not yet run any user code."""

import contextlib
from collections.abc import Sequence
from functools import partial

from gateway_client.contract import paths
from gateway_client.contract.environments import InputObject
from gateway_client.contract.errors import InputObjectCorrupt, InputObjectMissing
from runtime import operations
from runtime.agent import places
from runtime.backend import WritePart
from runtime.parallel import for_each
from runtime.sandbox import Sandbox
from supervisor.environments.digest import Digest
from supervisor.objects.store import ObjectStore

TRANSFERS_AT_ONCE = 8


async def place_inputs(sandbox: Sandbox, store: ObjectStore, inputs: Sequence[InputObject]) -> None:
    async with contextlib.AsyncExitStack() as stack:
        write_writable: WritePart = partial(_write_through_agent, sandbox)
        write_read_only = write_writable
        if any(item.read_only for item in inputs):
            writing = sandbox.backend.writing_read_only(sandbox.spec.sandbox_id)
            write_read_only = await stack.enter_async_context(writing)

        async def place(numbered: tuple[int, InputObject]) -> None:
            write = write_read_only if numbered[1].read_only else write_writable
            await _place(sandbox, store, write, *numbered)

        await for_each(enumerate(inputs), place, TRANSFERS_AT_ONCE)


async def _place(
    sandbox: Sandbox, store: ObjectStore, write: WritePart, index: int, item: InputObject
) -> None:
    path = places.INPUTS + item.mount_path if _is_linked(item) else item.mount_path
    field = f"input_objects.{index}"
    digest = Digest()

    async def sink(chunk: bytes) -> None:
        offset = digest.size
        await digest.add(chunk)
        if digest.size > item.size_bytes:
            raise InputObjectCorrupt(
                f"{field}.size_bytes: {item.object_key} is larger than {item.size_bytes} bytes"
            )
        await write(path, offset, chunk, item.executable)

    try:
        await store.download(item.object_key, sink)
    except InputObjectMissing as error:
        raise InputObjectMissing(f"{field}.object_key: {error}") from None
    if digest.size != item.size_bytes:
        raise InputObjectCorrupt(f"{field}.size_bytes: {item.object_key} is {digest.size} bytes")
    if digest.sha256 != item.sha256:
        raise InputObjectCorrupt(f"{field}.sha256: {item.object_key} has another SHA-256")
    if digest.size == 0:
        await write(path, 0, b"", item.executable)
    if _is_linked(item):
        await sandbox.ask(operations.LINK_INPUT, {"path": item.mount_path})


async def _write_through_agent(
    sandbox: Sandbox, path: str, offset: int, chunk: bytes, executable: bool
) -> None:
    arguments = {"path": path, "offset": offset, "executable": executable}
    await sandbox.ask(operations.WRITE_INPUT, arguments, chunk)


def _is_linked(item: InputObject) -> bool:
    return item.read_only and not paths.is_within(item.mount_path, paths.READ_ONLY_ROOTS)
