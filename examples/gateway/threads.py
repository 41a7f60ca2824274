"""Routes that list, fork, roll back and delete threads."""

import contextlib
from functools import partial

from pydantic import Field
from quart import Blueprint
from quart.typing import ResponseReturnValue

import history
import jobs
import terminals
from context import USER, gateway
from forms import Form, check_thread_name, read_form
from gateway_client import ExecServiceError, errors

routes = Blueprint("threads", __name__, url_prefix="/threads")

_COPY_SECONDS = 600


class ForkForm(Form):
    name: str = Field(description="Give the new thread a name.")


@routes.get("")
async def list_threads() -> ResponseReturnValue:
    names = await history.threads()
    return {"threads": [{"name": each, "busy": each in jobs.running} for each in names]}


@routes.delete("/<thread_id>")
async def delete_thread(thread_id: str) -> ResponseReturnValue:
    _require_unused(thread_id)
    with jobs.reserve(thread_id):
        if any(each.thread_id == thread_id for each in await gateway.kept_turns(USER)):
            raise errors.Conflict("This thread has results waiting. Store or discard them first.")
        await gateway.delete_thread(USER, thread_id)
        if workdir := await gateway.workdirs.find(USER, thread_id):
            await gateway.workdirs.delete(workdir)
        await history.delete_thread(thread_id)
    return {}


@routes.post("/<thread_id>/turns/<turn_id>/rollback")
async def roll_back(thread_id: str, turn_id: str) -> ResponseReturnValue:
    await read_form(Form)
    _require_unused(thread_id)
    undone = await history.load(thread_id, turn_id) if turn_id.isalnum() else None
    if not undone or not undone.snapshot_id:
        raise errors.SnapshotNotFound("No snapshot was taken before that turn.")
    if undone.snapshot_id not in [e.snapshot_id for e in await gateway.snapshots.list(USER)]:
        raise errors.SnapshotNotFound("The snapshot from before that turn has expired.")
    title = f"Roll back to before: {undone.title}"
    job = await jobs.start(thread_id, title, partial(_roll_back, undone.snapshot_id))
    return job.record.model_dump(mode="json"), 202


@routes.post("/<thread_id>/forks")
async def fork(thread_id: str) -> ResponseReturnValue:
    name = check_thread_name((await read_form(ForkForm)).name)
    if name == thread_id or name in await history.threads() or await _has_files(name):
        raise errors.Conflict(f"There is already a thread named {name}. Choose another name.")
    if await gateway.workdirs.find(USER, thread_id):
        raise errors.WrongFileMode("A live thread cannot be forked.")
    _require_unused(thread_id)
    job = await jobs.start(name, f"Fork from {thread_id}", partial(_copy_from, thread_id))
    return job.record.model_dump(mode="json"), 202


async def _roll_back(snapshot_id: str, job: jobs.Job) -> None:
    """It leaves /__global__ alone, since that is every thread's. It can be rolled back too."""
    only = ["/workspace"]
    async with job.open_turn(
        max_runtime_seconds=_COPY_SECONDS, paths=only, output_paths=only
    ) as turn:
        try:
            await job.take_snapshot(turn)
        except errors.SnapshotLimitReached as error:
            job.record.notices.append(f"This rollback cannot be undone: {error.message}")
        kept = await turn.roll_back(snapshot_id)
    job.record.outcome = _outcome(job, "rolled back")
    if kept:
        job.record.notices.append(f"Later uploads are kept, such as {', '.join(kept[:10])}.")


async def _copy_from(source: str, job: jobs.Job) -> None:
    """Unlike a copy of the listed files, a snapshot also has `.git`, links and modes."""
    with jobs.reserve(source):
        async with gateway.turn(USER, source, max_runtime_seconds=_COPY_SECONDS) as original:
            snapshot_id = (await original.snapshot(expires_in_seconds=3600)).snapshot_id
    job.record.problems += original.result.problems
    if charge := original.result.charge:
        job.record.notices.append(f"Reading {source} took another {charge.compute_minutes} min.")
    only = ["/workspace"]
    try:
        async with job.open_turn(
            max_runtime_seconds=_COPY_SECONDS, paths=only, output_paths=only
        ) as turn:
            # `turn.roll_back` takes only the thread's own snapshots.
            await turn.compute.roll_back_environment(await turn.environment(), snapshot_id)
    finally:
        with contextlib.suppress(ExecServiceError):
            await gateway.snapshots.delete(USER, snapshot_id)
    job.record.outcome = _outcome(job, "copied")


def _outcome(job: jobs.Job, done: str) -> str:
    if job.record.problems:
        return f"The files may not all be {done}. See the warnings."
    return f"The files are {done}."


async def _has_files(thread_id: str) -> bool:
    is_live = await gateway.workdirs.find(USER, thread_id) is not None
    return is_live or bool(await gateway.storage.list_files(USER, thread_id, limit=1))


def _require_unused(thread_id: str) -> None:
    jobs.require_idle(thread_id)
    if any(thread == thread_id for thread, _ in terminals.opened):
        raise errors.ScopeBusy("A terminal is open in this thread. Exit its shell first.")
