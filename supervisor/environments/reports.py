"""Says what happened in environments: one's history, and the operator's list."""

from typing import Any

from gateway_client.contract import history, tools
from gateway_client.contract.admin import environments as models
from gateway_client.contract.admin import routes
from gateway_client.contract.environments import State
from gateway_client.contract.errors import EnvironmentNotFound
from gateway_client.contract.fields import EnvironmentRequest
from gateway_client.contract.history import CommandRecord
from supervisor.environments.manager import ResourceManager
from supervisor.environments.registry import Registry
from supervisor.environments.tools import endings, event_log
from supervisor.model import states
from supervisor.model.calls import Call, Handlers
from supervisor.model.rows import EnvironmentRow
from supervisor.store import environments, events, reports, search
from supervisor.store.database import Transaction


class Reports:
    handlers = Handlers["Reports"]()

    def __init__(self, manager: ResourceManager, registry: Registry) -> None:
        self._manager, self._registry = manager, registry
        self._database = manager.services.database

    @handlers.add(tools.GET_ENVIRONMENT_HISTORY)
    async def owners_history(
        self, _: Call, request: EnvironmentRequest
    ) -> history.EnvironmentHistory:
        return await self._report(request.environment_id)

    @handlers.add(routes.HISTORY)
    async def operators_history(
        self, _: Call, request: models.OneEnvironment
    ) -> models.EnvironmentReport:
        return await self._report(request.environment_id)

    @handlers.add(routes.ENVIRONMENTS)
    async def page(self, _: Call, query: models.EnvironmentQuery) -> models.EnvironmentPage:
        rows = await self._database.read(search.page, query)
        shown = rows[: query.limit]
        details = [self._manager.detail(row) for row in shown]
        if query.summaries:
            known = {row.environment_id: self._running_in(row) for row in shown}
            await self._save_events(*known)
            found = await self._database.read(
                lambda each: [reports.summary(each, r) for r in shown]
            )
            for detail, row, (name, summary) in zip(details, shown, found, strict=True):
                if name and summary.last_command:
                    _mark_if_lost(
                        summary.last_command,
                        name in known[row.environment_id] | self._running_in(row),
                    )
                detail.summary = summary
        last_id = shown[-1].environment_id if len(rows) > len(shown) else None
        return models.EnvironmentPage(environments=details, next_before_id=last_id)

    async def _report(self, environment_id: str) -> models.EnvironmentReport:
        environment = self._registry.get(environment_id)
        if environment and environment.sandbox and environment.state == State.RUNNING:
            await endings.ask(environment.sandbox, environment.events)
        row = await self._manager.get(environment_id)
        running = self._running_in(row)
        await self._save_events(environment_id)

        def read(
            transaction: Transaction,
        ) -> tuple[EnvironmentRow, dict[str, CommandRecord], dict[str, Any]]:
            if (stored := environments.get(transaction, environment_id)) is None:
                raise EnvironmentNotFound("environment_id: the environment has just been pruned")
            changes, refusals, totals = (
                list(events.of_kind(transaction, environment_id, kind).values())
                for kind in (history.StateChange, history.RefusedEgress, history.ResourceTotals)
            )
            return (
                stored,
                events.of_kind(transaction, environment_id, CommandRecord),
                {
                    "states": changes,
                    "refused_egress": refusals,
                    "resources": totals[0] if totals else None,
                    "files": reports.files(transaction, stored),
                    "bill": reports.bill(transaction, stored),
                },
            )

        row, commands, fields = await self._database.read(read)
        running |= self._running_in(row)
        for name, command in commands.items():
            _mark_if_lost(command, name in running)
        slots = (slot for slot in self._manager.services.fleet if slot.backend_id == row.backend_id)
        return models.EnvironmentReport(
            environment=self._manager.detail(row),
            commands=list(commands.values()),
            uses_image=all(slot.images is not None for slot in slots),
            **fields,
        )

    async def _save_events(self, *environment_ids: str) -> None:
        """When it returns, a batch that someone else was saving is stored too."""
        if logs := [each.events for each in map(self._registry.get, environment_ids) if each]:
            await event_log.save(self._database, logs, or_wait=True)

    def _running_in(self, row: EnvironmentRow) -> set[str]:
        """The names of the commands that can still be running."""
        environment = self._registry.get(row.environment_id)
        is_gone = row.state in states.FINISHED or (
            row.state == State.PAUSED and not row.processes_kept
        )
        return set() if is_gone or not environment else set(environment.events.running)


def _mark_if_lost(command: CommandRecord, is_followed: bool) -> None:
    if command.status == "running" and not is_followed:
        command.status = "unknown"
