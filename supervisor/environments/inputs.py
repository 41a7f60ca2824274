"""Copies input objects into a sandbox that has not yet run any user code."""

from collections.abc import Sequence
from functools import partial

from gateway_client.contract import paths
from gateway_client.contract.environments import InputObject
from gateway_client.contract.errors import InputObjectCorrupt, InputObjectMissing
from runtime import operations
from runtime.agent import places
from runtime.sandbox import Sandbox
from supervisor.environments.digest import Digest
from supervisor.objects.store import ObjectStore
from supervisor.parallel import for_each

TRANSFERS_AT_ONCE = 8


async def place_inputs(sandbox: Sandbox, store: ObjectStore, inputs: Sequence[InputObject]) -> None:
    await for_each(enumerate(inputs), partial(_place, sandbox, store), TRANSFERS_AT_ONCE)


async def _place(sandbox: Sandbox, store: ObjectStore, numbered: tuple[int, InputObject]) -> None:
    index, item = numbered
    field = f"input_objects.{index}"
    digest = Digest()

    async def sink(chunk: bytes) -> None:
        offset = digest.size
        await digest.add(chunk)
        if digest.size > item.size_bytes:
            raise InputObjectCorrupt(
                f"{field}.size_bytes: {item.object_key} is larger than {item.size_bytes} bytes"
            )
        await _write(sandbox, item, offset, chunk)

    try:
        await store.download(item.object_key, sink)
    except InputObjectMissing as error:
        raise InputObjectMissing(f"{field}.object_key: {error}") from None
    if digest.size != item.size_bytes:
        raise InputObjectCorrupt(f"{field}.size_bytes: {item.object_key} is {digest.size} bytes")
    if digest.sha256 != item.sha256:
        raise InputObjectCorrupt(f"{field}.sha256: {item.object_key} has another SHA-256")
    if digest.size == 0:
        await _write(sandbox, item, 0, b"")
    if _is_linked(item):
        await sandbox.ask(operations.LINK_INPUT, {"path": item.mount_path})


async def _write(sandbox: Sandbox, item: InputObject, offset: int, chunk: bytes) -> None:
    if item.read_only:
        path = places.INPUTS + item.mount_path if _is_linked(item) else item.mount_path
        sandbox_id = sandbox.spec.sandbox_id
        await sandbox.backend.write_read_only(sandbox_id, path, offset, chunk, item.executable)
    else:
        arguments = {"path": item.mount_path, "offset": offset, "executable": item.executable}
        await sandbox.ask(operations.WRITE_INPUT, arguments, chunk)


def _is_linked(item: InputObject) -> bool:
    return item.read_only and not paths.is_within(item.mount_path, paths.READ_ONLY_ROOTS)
