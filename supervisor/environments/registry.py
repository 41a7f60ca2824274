"""Holds an Environment for every unfinished row, and runs a task for each.

One that is paused on disk is *dormant* while it has nothing to do: it has no task, and is in memory
only while a caller holds it. A message or its expiry gives it a task again.
"""

import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from weakref import WeakValueDictionary

import structlog
import trio

from gateway_client.contract.environments import State
from gateway_client.contract.errors import DatabaseUnavailable
from runtime.backends.base import Backend
from runtime.concurrency.future import Future
from supervisor.environments import reporting
from supervisor.environments.environment import Environment, Observer
from supervisor.environments.fork_barrier import ForkBarrier
from supervisor.environments.mailbox import Claimed, SkillsChanged, Start
from supervisor.environments.reaper import Reaper
from supervisor.environments.services import Services
from supervisor.environments.tools import event_log
from supervisor.environments.unknown_sandboxes import set_aside_if_used
from supervisor.model import states
from supervisor.model.rows import EnvironmentRow
from supervisor.store import environments, pauses

_SKILLS_SECONDS = 15
# Expiries follow the wall clock, which can be set.
_RECHECK_SECONDS, _RETRY_SECONDS = 60, 1
_MAY_RUN_CODE = (State.CREATING, State.WARM_BINDING, State.RESUMING, State.RUNNING)

log = structlog.get_logger()


class Registry:
    """`run_task` runs one environment's task, with restarts, for as long as it needs one."""

    def __init__(
        self, services: Services, reaper: Reaper, run_task: Callable[[Environment], Awaitable[None]]
    ) -> None:
        self._services = services
        self._reaper = reaper
        self._run_task = run_task
        self._live: dict[str, Environment] = {}
        self._dormant = WeakValueDictionary[str, Environment]()
        self._became_dormant = trio.Event()
        self.dormant_counts = Counter[pauses.Kind]()
        self._nursery: trio.Nursery | None = None
        self.observers: list[Observer] = [reporting.log_change, reporting.count_change]

    def __iter__(self) -> Iterator[Environment]:
        return iter(list(self._live.values()))

    def get(self, environment_id: str) -> Environment | None:
        """None unless it has a task. For one that may be paused, use `find`."""
        return self._live.get(environment_id)

    async def find(self, environment_id: str) -> Environment | None:
        """Like `get`, but it also loads a dormant one."""

        def in_memory() -> Environment | None:
            return self._live.get(environment_id) or self._dormant.get(environment_id)

        database = self._services.database
        if in_memory() or not await database.read(pauses.is_on_disk, environment_id):
            return in_memory()
        # Not `read`: its snapshot could be older than a task that has come and gone.
        row, launch, _ = await database.write(environments.load, environment_id)
        if in_memory() or not row.is_on_disk:
            return in_memory()
        environment = self._dormant[environment_id] = self._new(row)
        environment.launch = launch
        return environment

    def rows(self) -> list[EnvironmentRow]:
        """The stored row of each unfinished environment that is not dormant."""
        return [each.stored_row for each in self if each.state not in states.FINISHED]

    async def recover(self) -> None:
        """Load what the last daemon left. Call this before any request is served."""
        database = self._services.database
        await database.write(environments.stop_those_without_variables)
        self.dormant_counts = await database.read(pauses.count_on_disk)
        for row in await database.read(environments.unfinished_but_on_disk):
            self._enter(row)

    async def rescue(self, backend: Backend, sandbox_id: str) -> bool:
        """Set a sandbox aside if it holds work that the database lacks. Return whether it does."""
        if row := await set_aside_if_used(self._services, backend, sandbox_id):
            self._enter(row)
        return row is not None

    async def run(self) -> None:
        """The parent of every environment's task."""
        async with trio.open_nursery() as nursery:
            for environment in self:
                nursery.start_soon(self._run_one, environment, name="environment")
            self._nursery = nursery
            try:
                await self._wake_at_expiries()
            finally:
                self._nursery = None

    def add(self, row: EnvironmentRow, fork: ForkBarrier | None = None) -> None:
        """Start the task of a row that was just inserted."""
        self._enter(row).mailbox.post(Start(fork))

    def reassign(self, row: EnvironmentRow) -> None:
        """Tell a warm sandbox's task that its row was just claimed or retired."""
        if environment := self.get(row.environment_id):
            if row.state == State.WARM_BINDING:
                environment.started = Future[None]()
                environment.mailbox.post(Claimed())
            environment.update(row)

    async def refresh_skills(self, user_id: str) -> list[str]:
        """Have a user's environments follow their grants. Return those that did not in time."""
        active = (each for each in self if each.state in _MAY_RUN_CODE)
        own = [each for each in active if each.stored_row.user_id == user_id]
        for environment in own:
            environment.mailbox.post(SkillsChanged())
        with trio.move_on_after(_SKILLS_SECONDS):
            for environment in own:
                await environment.until(partial(_has_current_skills, environment))
        behind = (each for each in own if not _has_current_skills(each))
        return sorted(each.stored_row.environment_id for each in behind)

    async def save_activity(self) -> None:
        """Store what each running environment has counted since the last time."""
        if rows := [each.row for each in self if each.state == State.RUNNING]:
            await self._services.database.write(environments.save_activity, rows)
        await event_log.save(self._services.database, (each.events for each in self))

    def _new(self, row: EnvironmentRow) -> Environment:
        environment = Environment(row, self._services.clock, self._observe)
        environment.mailbox.on_post = partial(self._wake, row.environment_id)
        return environment

    def _enter(self, row: EnvironmentRow) -> Environment:
        self._start(environment := self._new(row))
        return environment

    def _start(self, environment: Environment) -> None:
        self._live[environment.stored_row.environment_id] = environment
        if self._nursery:
            self._nursery.start_soon(self._run_one, environment, name="environment")

    def _wake(self, environment_id: str) -> None:
        if environment := self._dormant.pop(environment_id, None):
            self.dormant_counts[pauses.Kind.of(environment.stored_row)] -= 1
            self._start(environment)

    async def _wake_at_expiries(self) -> None:
        database, clock = self._services.database, self._services.clock
        while True:
            self._became_dormant, seconds = trio.Event(), float(_RETRY_SECONDS)
            with contextlib.suppress(DatabaseUnavailable):
                expired, following = await database.read(pauses.expiries_on_disk, clock())
                for environment_id in expired:
                    await self._wake_expired(environment_id)
                left = (following - clock()).total_seconds() if following else _RECHECK_SECONDS
                seconds = min(max(left, 0), _RECHECK_SECONDS)
            with trio.move_on_after(seconds):
                await self._became_dormant.wait()

    async def _wake_expired(self, environment_id: str) -> None:
        """This runs in the parent of every task, so one damaged row must not raise."""
        try:
            if environment := await self.find(environment_id):
                self._wake(environment.stored_row.environment_id)
        except DatabaseUnavailable:
            raise
        except Exception:
            log.exception("it cannot be loaded", operation="expire", environment_id=environment_id)

    def _observe(self, before: EnvironmentRow, after: EnvironmentRow) -> None:
        for observer in self.observers:
            observer(before, after)

    async def _run_one(self, environment: Environment) -> None:
        row = environment.stored_row
        structlog.contextvars.clear_contextvars()
        structlog.contextvars.bind_contextvars(environment_id=row.environment_id)
        # A recovered row may be from a backup, and say "never started" of a sandbox that was used.
        may_be_used = not row.started_at and not environment.mailbox.pending(Start)
        while environment.needs_task:
            await self._run_task(environment)
            await event_log.save(self._services.database, [environment.events])
        del self._live[row.environment_id]
        if environment.stored_row.is_on_disk:
            self._dormant[row.environment_id] = environment
            self.dormant_counts[pauses.Kind.of(row)] += 1
            self._became_dormant.set()
            return
        backend = self._services.fleet[row.backend_id].backend
        self._reaper.add(backend, row.environment_id, self.rescue if may_be_used else None)


def _has_current_skills(environment: Environment) -> bool:
    return environment.state not in _MAY_RUN_CODE or not environment.mailbox.pending(SkillsChanged)
