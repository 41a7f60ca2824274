"""Copies input objects into a sandbox, before its user code starts or while that runs."""

import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from gateway_client.contract import errors, paths
from gateway_client.contract.environments import AddInputsRequest, InputArchive, InputObject
from gateway_client.contract.errors import InputObjectCorrupt, InputObjectMissing
from runtime.agent.files.scan import source_of
from runtime.backends.base import Content, ReadOnlyWriter
from runtime.backends.connection import ANSWER_SECONDS, AgentConnection
from runtime.backends.layout import read_only_path
from runtime.backends.sandbox import Sandbox
from runtime.concurrency.nurseries import for_each
from runtime.protocol import files
from runtime.protocol.messages import AnswerT, StreamOperation
from runtime.protocol.version0 import upload_in_parts
from supervisor.environments.transfer.baseline import Baseline
from supervisor.model.rows import Launch
from supervisor.objects.digest import Digest
from supervisor.objects.store import TRANSFERS_AT_ONCE, ObjectStore, Sink

# The agent may have to hash a file that is in the way, or measure the disk.
_REPLACING_SECONDS = 10 * ANSWER_SECONDS


async def upload(agent: AgentConnection, operation: files.Upload, content: Content) -> str:
    """Write a file and return its stamp, if known. If `content` raises, nothing is left of it."""
    if (await agent.connect()).version:
        return (await _send(agent, operation, content)).stamp
    await upload_in_parts(partial(agent.call, answer_within=_REPLACING_SECONDS), operation, content)
    return ""


async def place_inputs(sandbox: Sandbox, store: ObjectStore, launch: Launch) -> Baseline:
    """Copy a new environment's inputs in, and then its archives. The first failure stops all."""
    baseline = Baseline()

    async def place(numbered: tuple[int, InputObject]) -> None:
        stamp = await _copy_in(sandbox, store, writer, *numbered, once=(), replaceable=None)
        baseline.placed[numbered[1].mount_path] = stamp

    async with sandbox.backend.writing_read_only(sandbox.spec.sandbox_id) as writer:
        await for_each(enumerate(launch.inputs), place, TRANSFERS_AT_ONCE)
    room = launch.resources.disk_bytes - sum(item.size_bytes for item in launch.inputs)
    for index, archive in enumerate(launch.archives):
        unpacking = files.UnpackArchive(path=archive.root, offset=0, room=room)
        content = partial(_download, store, f"archives.{index}", archive)
        unpacked = baseline.archives[archive.root] = await _send(sandbox.agent, unpacking, content)
        baseline.displaced += unpacked.displaced
    return baseline


async def add_inputs(
    sandbox: Sandbox,
    store: ObjectStore,
    request: AddInputsRequest,
    once: Callable[[str], list[str]],
    stored: Mapping[str, list[str]],
    on_placed: Callable[[InputObject], None],
) -> None:
    """Copy inputs in while user code runs. Each appears whole.

    `once` gives the idempotency key for each input. `stored` has, by path, the hashes of the
    versions that the caller has a copy of, which may be replaced. What is in the way fails only its
    own input, since one that is cancelled may be in place, and would pass for a result. Any other
    failure stops all.
    """
    conflicts: list[errors.ExecServiceError] = []

    async def add(numbered: tuple[int, InputObject]) -> None:
        index, item = numbered
        replaceable = None if request.overwrite else [item.sha256, *stored.get(item.mount_path, ())]
        try:
            await _copy_in(sandbox, store, writer, index, item, once(str(index)), replaceable)
        except (errors.FileExists, errors.WrongFileType, errors.PermissionDenied) as conflict:
            conflicts.append(conflict)
        else:
            on_placed(item)

    async with sandbox.backend.writing_read_only(sandbox.spec.sandbox_id) as writer:
        await for_each(enumerate(request.input_objects), add, TRANSFERS_AT_ONCE)
    if conflicts:
        raise conflicts[0]


async def remove_inputs(
    sandbox: Sandbox,
    unwanted: Collection[str],
    known: Mapping[str, InputObject],
    stored: Mapping[str, list[str]],
    on_removed: Callable[[str], None],
) -> None:
    """Delete inputs, except those whose hash is not in `stored`, which is as for `add_inputs`."""
    items = {path: known[path] for path in unwanted if path in known}
    async with sandbox.backend.writing_read_only(sandbox.spec.sandbox_id) as writer:
        for path in unwanted:
            if paths.is_within(path, paths.WRITABLE_ROOTS):
                escaped = paths.escape_path(items[path].real_path if path in items else path)
                removal = files.RemoveInput(path=escaped, replaceable=stored[path])
                await sandbox.agent.call(removal, answer_within=_REPLACING_SECONDS)
            if path in items and items[path].read_only:
                await writer.move(_stored_path(items[path]), None)
            on_removed(path)


async def _send(
    agent: AgentConnection, operation: StreamOperation[AnswerT], content: Content
) -> AnswerT:
    async with agent.stream(operation, answer_within=_REPLACING_SECONDS) as stream:
        try:
            await content(stream.send)
        except errors.ExecServiceError:
            # The agent deletes the temporary file first, so that the caller does not find it.
            await stream.cancel()
            raise
        return await stream.finish()


async def _copy_in(
    sandbox: Sandbox,
    store: ObjectStore,
    writer: ReadOnlyWriter,
    index: int,
    item: InputObject,
    once: Sequence[str],
    replaceable: list[str] | None,
) -> str:
    """Return the file's stamp, if it is known."""

    async def content(sink: Sink) -> None:
        await _download(store, f"input_objects.{index}", item, sink)
        # The link is made before the file is committed, so a refused link leaves the old file.
        if _stored_path(item) != item.mount_path:
            link = files.LinkInput(path=item.mount_path, replaceable=replaceable)
            await sandbox.agent.call(link, answer_within=_REPLACING_SECONDS)

    if item.read_only:
        await writer.write(_stored_path(item), content, 0o755 if item.executable else 0o644)
        return ""
    operation = files.Upload(
        path=paths.escape_path(item.real_path),
        source=source_of(item.real_path),
        offset=0,
        size=item.size_bytes,
        transfer_id=secrets.token_hex(8),
        commit_once=once,
        mode=0o755 if item.mode is None and item.executable else item.mode,
        modified_us=item.modified_us,
        replaceable=replaceable,
    )
    return await upload(sandbox.agent, operation, content)


async def _download(
    store: ObjectStore, field: str, item: InputObject | InputArchive, sink: Sink
) -> None:
    """Pass an object to `sink`. Raises unless it has the declared size and hash."""
    digest = Digest()

    async def hash_and_pass_on(chunk: bytes) -> None:
        if digest.size + len(chunk) > item.size_bytes:
            raise InputObjectCorrupt(
                f"{field}.size_bytes: {item.object_key} is larger than {item.size_bytes} bytes"
            )
        await digest.add(chunk)
        await sink(chunk)

    try:
        await store.download(item.object_key, hash_and_pass_on)
    except InputObjectMissing as error:
        raise InputObjectMissing(f"{field}.object_key: {error}") from None
    if digest.size != item.size_bytes:
        raise InputObjectCorrupt(f"{field}.size_bytes: {item.object_key} is {digest.size} bytes")
    if digest.sha256 != item.sha256:
        raise InputObjectCorrupt(f"{field}.sha256: {item.object_key} has another SHA-256")


def _stored_path(item: InputObject) -> str:
    return read_only_path(item.mount_path) if item.read_only else item.mount_path
