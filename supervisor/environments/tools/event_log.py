"""An environment's commands and refused connections, on their way to the database.

They are stored in batches, so that no call waits for them. A crash loses the last batch.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import structlog
import trio

from gateway_client.contract.commands import TIMEOUT_EXIT_CODE
from gateway_client.contract.errors import DatabaseUnavailable
from gateway_client.contract.history import (
    CommandEnding,
    CommandKind,
    CommandRecord,
    RefusedEgress,
    ResourceTotals,
)
from runtime.protocol.commands import Outcome
from supervisor.model.clock import Clock
from supervisor.model.redaction import HIDDEN, KnownValues, first_line
from supervisor.store import events
from supervisor.store.database import Database, Transaction

_SUMMARY_CHARACTERS, _HEAD_CHARACTERS, _TAIL_CHARACTERS = 120, 400, 800
_ERROR_CHARACTERS = 400
# While the database is down, older unsaved events are dropped.
_MAX_UNSAVED = 500


@dataclass(frozen=True)
class RunningCommand:
    record: CommandRecord
    hidden: KnownValues | None
    """The values of its variables. If they are not known, none of its text is stored."""


class EventLog:
    """A command's name is its idempotency key, so a repeated call has one entry."""

    def __init__(self, environment_id: str, clock: Clock) -> None:
        self.environment_id = environment_id
        self._clock = clock
        self.running: dict[str, RunningCommand] = {}
        """The commands whose end this daemon expects to see."""
        self.news = trio.Event()
        """Set when one of them that outlives its call may have ended."""
        self._unsaved: dict[str, events.Event] = {}
        self._refusal_count = 0

    def begin(self, name: str, kind: CommandKind, source: str, hidden: KnownValues) -> bool:
        """Note that a command was asked for. Return False if it is running already."""
        if name in self.running:
            return False
        summary = hidden.head(first_line(source), _SUMMARY_CHARACTERS)
        record = CommandRecord(at=self._clock(), kind=kind, summary=summary)
        self.running[name] = RunningCommand(record, hidden)
        # An unsaved end must not be replaced by the beginning of a repeat.
        self._add(name, self._unsaved.get(name, record))
        return True

    def note_id(self, name: str, command_id: str) -> None:
        """Note that a background command or a terminal has started, and outlives its call."""
        if command := self.running.get(name):
            record = command.record.model_copy(update={"command_id": command_id})
            self.running[name] = RunningCommand(record, command.hidden)
            self._add(name, record)
            self.news.set()

    def note_activity(self) -> None:
        """Call this when the agent's counts of commands change."""
        if any(each.record.command_id for each in self.running.values()):
            self.news.set()

    def end(self, name: str, outcome: Outcome, seconds: float | None, stderr: str = "") -> None:
        """Note how a command ended."""
        if command := self.running.get(name):
            exit_code = TIMEOUT_EXIT_CODE if outcome.ending == "timeout" else outcome.exit_code
            text = (
                _excerpts(stderr, command.hidden) if stderr and command.hidden is not None else {}
            )
            seconds = seconds and round(seconds, 3)
            self._close(name, status=_status(outcome), exit_code=exit_code, seconds=seconds, **text)

    def fail(self, name: str, error: str | None) -> None:
        """Note that a command's call failed, or with no `error`, that its end will not be seen."""
        if command := self.running.get(name):
            shown = error and command.hidden and command.hidden.head(error, _ERROR_CHARACTERS)
            self._close(name, status="error" if error else "unknown", error=shown)

    def note_refusal(self, reason: str) -> None:
        """Count a connection that the egress proxy did not make."""
        earlier = self._unsaved.get(reason := reason[:_ERROR_CHARACTERS])
        if not earlier:
            # A scan of many hosts must not push commands out.
            if self._refusal_count >= events.KEPT[RefusedEgress]:
                return
            self._refusal_count += 1
        count = earlier.count if isinstance(earlier, RefusedEgress) else 0
        self._add(reason, RefusedEgress(at=self._clock(), reason=reason, count=count + 1))

    def note_resources(self, **totals: Any) -> None:
        """Note what the sandbox has used in all."""
        self._add("totals", ResourceTotals(at=self._clock(), **totals))

    def take_unsaved(self) -> dict[str, events.Event]:
        """For `save`."""
        taken, self._unsaved, self._refusal_count = self._unsaved, {}, 0
        return taken

    def put_back(self, taken: dict[str, events.Event]) -> None:
        """For `save`, if it has failed."""
        newer, self._unsaved = self._unsaved, taken
        for name, event in newer.items():
            self._add(name, event)

    def _close(self, name: str, **fields: Any) -> None:
        earlier = self._unsaved.get(name)
        record = self.running.pop(name).record
        if not (isinstance(earlier, CommandRecord) and earlier.exit_code is not None):
            self._add(name, record.model_copy(update=fields))

    def _add(self, name: str, event: events.Event) -> None:
        self._unsaved[name] = event
        if len(self._unsaved) > _MAX_UNSAVED:
            del self._unsaved[next(iter(self._unsaved))]


async def save(database: Database, logs: Iterable[EventLog], *, or_wait: bool = False) -> None:
    """Store what these have noted. If the database is down, they keep it for the next time.

    With `or_wait` it takes its turn among the writes even if nothing is unsaved.
    """

    def store(transaction: Transaction) -> None:
        for log, batch in batches.items():
            events.save(transaction, log.environment_id, batch)

    batches = {log: batch for log in logs if (batch := log.take_unsaved())}
    try:
        with trio.CancelScope(shield=True):
            if batches or or_wait:
                await database.write(store)
    except DatabaseUnavailable:
        for log, batch in batches.items():
            log.put_back(batch)
    except Exception:  # noqa: BLE001
        # The history must not be able to fail the heartbeat, or an environment's end.
        structlog.get_logger().exception("a batch of history was dropped", operation="history")


def _status(outcome: Outcome) -> CommandEnding:
    if outcome.ending:
        return outcome.ending
    if outcome.exit_code and outcome.memory_ran_out:
        return "out_of_memory"
    return "disk_full" if outcome.exit_code and outcome.disk_full else "exited"


def _excerpts(stderr: str, hidden: KnownValues) -> dict[str, Any]:
    if len(stderr) <= (whole := _HEAD_CHARACTERS + _TAIL_CHARACTERS):
        return {"stderr_head": hidden.head(stderr, 2 * whole)}
    head, tail = hidden.head(stderr, _HEAD_CHARACTERS), hidden.tail(stderr, _TAIL_CHARACTERS)
    return {"stderr_head": head, "stderr_tail": tail or HIDDEN}
