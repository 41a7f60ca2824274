"""Learns how background commands and terminals ended, for the environment's history."""

import contextlib

import trio

from gateway_client.contract.errors import CommandNotFound, ExecServiceError
from gateway_client.contract.history import CommandRecord
from runtime.backends.sandbox import Sandbox
from runtime.protocol.channel import ChannelClosed
from runtime.protocol.commands import BackgroundStatus, DescribeEnding
from runtime.protocol.terminals import ListTerminals, TerminalState
from supervisor.environments.tools.event_log import EventLog, RunningCommand
from supervisor.store import events
from supervisor.store.database import Database

_ANSWER_SECONDS = 2
_PAUSE_SECONDS = 0.5


async def follow(sandbox: Sandbox, log: EventLog) -> None:
    """Ask the agent whenever it may have news, until cancelled."""
    while True:
        await log.news.wait()
        await trio.sleep(_PAUSE_SECONDS)
        log.news = trio.Event()
        await ask(sandbox, log)


async def adopt(database: Database, log: EventLog) -> None:
    """Take over those that an earlier daemon saw start.

    Their own variables are not known any more, so their stderr could not be redacted.
    """
    stored = await database.read(events.of_kind, log.environment_id, CommandRecord)
    for name, record in stored.items():
        if record.status == "running" and record.command_id:
            log.running.setdefault(name, RunningCommand(record, None))


async def ask(sandbox: Sandbox, log: EventLog) -> None:
    """Note those that have ended. An agent that is slow or gone holds nothing up."""
    started = {each.record.command_id: name for name, each in log.running.items()}
    names = {command_id: name for command_id, name in started.items() if command_id}
    if not (names and (channel := sandbox.agent.open_channel)):
        return
    with trio.move_on_after(_ANSWER_SECONDS), contextlib.suppress(ExecServiceError, ChannelClosed):
        if terminal_ids := [each for each in names if each.startswith("term_")]:
            listed = await channel.call(ListTerminals(wait_for=None, wait=0))
            states = {each.terminal_id: each for each in listed.terminals}
            for each in terminal_ids:
                _note(log, names.pop(each), states.get(each))
        for command_id, name in names.items():
            try:
                ending = await channel.call(DescribeEnding(command_id=command_id))
            except CommandNotFound:
                _note(log, name, None)
            else:
                _note(log, name, ending.status, ending.data.decode(errors="replace"))


def _note(
    log: EventLog, name: str, status: BackgroundStatus | TerminalState | None, stderr: str = ""
) -> None:
    if status is None:
        log.fail(name, None)
    elif status.outcome:
        log.end(name, status.outcome, status.seconds, stderr)
