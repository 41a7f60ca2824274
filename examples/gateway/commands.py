"""Runs the user's command or Python cell in a turn, and says how it ended."""

import contextlib
import signal
from functools import partial
from typing import Literal

from pydantic import Field

from forms import Form
from gateway_client import ExecServiceError, errors
from gateway_client.contract.background import CommandStatus
from gateway_client.contract.commands import ExecuteCommandResponse
from gateway_client.gateway import Turn
from jobs import Job

# The turn gets this much more than its command, for the snapshot and the start.
_MARGIN_SECONDS = 60
_STOP_REASONS = {
    "destroyed": "An operator stopped its sandbox.",
    "evicted": "Its sandbox was evicted from the cluster.",
    "lost": "Its sandbox was lost.",
}


class CommandForm(Form):
    command: str = Field(
        pattern=r"^\s*[^\s\x00][^\x00]*$",
        max_length=30_000,
        description="Type a command to run, of at most 30,000 characters.",
    )
    language: Literal["shell", "python"] = Field("shell", description="Choose shell or python.")
    timeout_seconds: int = Field(
        600, ge=1, le=3000, description="The time limit is a whole number from 1 to 3,000 seconds."
    )
    resource_class: Literal["small", "medium", "large"] = Field(
        "small", description="The size is small, medium or large."
    )
    snapshot: bool = False
    keep: bool = False
    wait: bool = True
    """Answer when the turn has ended, rather than when it has begun."""


async def run(form: CommandForm, job: Job) -> None:
    record = job.record
    record.can_stop = True
    async with job.open_turn(
        max_runtime_seconds=form.timeout_seconds + _MARGIN_SECONDS,
        resource_class=form.resource_class,
        keep_seconds=3600 if form.keep else 0,
        pause="always",
    ) as turn:
        await turn.environment()
        if form.snapshot and not turn.workdir:
            try:
                await job.take_snapshot(turn)
            except ExecServiceError as error:
                record.notices.append(f"This turn cannot be rolled back: {error.message}")
        try:
            ran = await (_run_python if form.language == "python" else _run_shell)(form, job, turn)
        except errors.EnvironmentNotRunning as error:
            record.outcome = await _why_stopped(turn, error.message)
        else:
            record.exit_code = ran.exit_code
            record.outcome = await _explain(ran, form, job, turn)


async def _run_shell(form: CommandForm, job: Job, turn: Turn) -> CommandStatus:
    record, environment, dropped = job.record, await turn.environment(), 0
    async for part in turn.compute.stream_command(
        environment, form.command, timeout_seconds=form.timeout_seconds, wait_seconds=0
    ):
        job.interrupt = partial(turn.compute.cancel_command, environment, part.command_id)
        record.state = "running"
        record.write("stdout", part.stdout)
        record.write("stderr", part.stderr)
        record.notices += [each for each in part.notices if each not in record.notices]
        dropped += part.dropped_bytes
    if dropped:
        record.notices.append(f"{dropped:,} bytes of output were dropped before they were read.")
    return part


async def _run_python(form: CommandForm, job: Job, turn: Turn) -> ExecuteCommandResponse:
    """A cell's output arrives at its end."""
    record, environment = job.record, await turn.environment()
    job.interrupt = partial(turn.compute.close_session, environment, kind="python")
    record.state = "running"
    ran = await turn.compute.run_python(
        environment, form.command, timeout_seconds=form.timeout_seconds
    )
    record.write("stdout", ran.stdout + (f"{ran.value}\n" if ran.value else ""))
    record.write("stderr", ran.stderr + (ran.error.traceback if ran.error else ""))
    record.displays = ran.results
    record.notices += ran.notices
    if ran.truncated:
        record.notices.append(
            "The sandbox had already cut more of the cell's output or plots, which is not counted."
        )
    return ran


async def _explain(
    ran: CommandStatus | ExecuteCommandResponse, form: CommandForm, job: Job, turn: Turn
) -> str:
    status = f"Exit status {ran.exit_code}."
    if job.was_stopped and ran.exit_code:
        return f"You stopped it. {status}"
    if ran.timed_out and _granted_seconds(turn) <= form.timeout_seconds:
        return f"{_out_of_time(turn)} {status}"
    if ran.timed_out:
        return f"It was ended at its time limit of {form.timeout_seconds} s. {status}"
    if ran.oom_killed:
        return f"It ran out of memory. Try a larger size. {status}"
    if ran.code == "NoSpace":
        return (
            f"It was ended because the disk is full. Delete files, or try a larger size. {status}"
        )
    if ran.code:
        return f"{await _why_stopped(turn, ran.code)} {status}"
    with contextlib.suppress(ValueError):
        return f"{status} That usually means {signal.Signals((ran.exit_code or 0) - 128).name}."
    return status


async def _why_stopped(turn: Turn, detail: str) -> str:
    reason = (await turn.compute.get_environment_status(await turn.environment())).stop_reason
    if reason == "deadline":
        return _out_of_time(turn)
    return _STOP_REASONS.get(reason or "", f"The service ended it ({reason or detail}).")


def _out_of_time(turn: Turn) -> str:
    seconds = _granted_seconds(turn)
    if turn.budget.max_runtime_seconds_source == "balance":
        return f"It was ended after the {seconds} s that your balance covered. Add cash to go on."
    return f"It was ended at the turn's limit of {seconds} s."


def _granted_seconds(turn: Turn) -> int:
    return turn.budget.effective_max_runtime_seconds - turn.earlier_seconds
