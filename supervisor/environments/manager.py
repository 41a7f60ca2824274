"""The ResourceManager admits environments and looks them up. Their own tasks do the rest."""

import structlog
import trio

from gateway_client.contract import errors
from gateway_client.contract.admin import EnvironmentPage, EnvironmentQuery
from gateway_client.contract.auth import AuthContext
from gateway_client.contract.environments import (
    CreateEnvironmentRequest,
    DestroyEnvironmentResponse,
    EnvironmentStatus,
    State,
    Usage,
)
from supervisor.environments import admission
from supervisor.environments.admission import Policy
from supervisor.environments.lifecycle import Environment, Services, not_running
from supervisor.readiness import ReadinessMonitor
from supervisor.reaper import Reaper
from supervisor.store import environments
from supervisor.store.rows import EnvironmentRow, StopOrder
from supervisor.tree import Child, Supervisor


class ResourceManager:
    """Every unfinished row has an Environment here, from its admission or from `recover`."""

    def __init__(
        self,
        services: Services,
        policy: Policy,
        readiness: ReadinessMonitor,
        reaper: Reaper,
        supervisor: Supervisor,
    ) -> None:
        self._services = services
        self._database = services.database
        self._policy = policy
        self._readiness = readiness
        self._reaper = reaper
        self._supervisor = supervisor
        self._live: dict[str, Environment] = {}
        self._nursery: trio.Nursery | None = None

    @property
    def active_count(self) -> int:
        return len(self._live)

    async def recover(self) -> None:
        """Take up what the last daemon left, before any request is served."""
        for row in await self._database.transact(environments.unfinished):
            self._add(row, is_new=False)
        for stray in await self._services.backend.list_sandboxes() - self._live.keys():
            self._reaper.add(stray)

    async def run(self) -> None:
        """The parent of every environment's task."""
        async with trio.open_nursery() as nursery:
            for environment in self._live.values():
                nursery.start_soon(self._keep, environment)
            self._nursery = nursery
            try:
                await trio.sleep_forever()
            finally:
                self._nursery = None

    async def create(self, auth: AuthContext, request: CreateEnvironmentRequest) -> EnvironmentRow:
        backend, now = self._services.backend, self._services.clock()
        application = admission.review(self._policy, backend, auth, request, now)
        row = await self._database.transact(admission.earlier_row, application.row)
        if row is None:
            await self._readiness.require_object_storage()
            row = await self._database.transact(admission.admit, self._policy, application)
        if row is application.row:
            self._add(row, is_new=True)
        if environment := self._live.get(row.environment_id):
            await environment.started.wait()
        row = await self.look_up(auth, row.environment_id)
        if row.state == State.FAILED:
            raise errors.ComputeUnavailable(f"the environment failed to start: {row.error}")
        return row

    async def look_up(self, auth: AuthContext, environment_id: str) -> EnvironmentRow:
        if environment := self._live.get(environment_id):
            return _owned(auth, environment.row)
        return _owned(auth, await self._database.transact(environments.get, environment_id))

    async def live(self, auth: AuthContext, environment_id: str) -> Environment:
        environment = self._live.get(environment_id)
        if environment is None:
            raise not_running(await self.look_up(auth, environment_id))
        _owned(auth, environment.stored_row)
        return environment

    async def destroy(
        self, auth: AuthContext, environment_id: str, order: StopOrder
    ) -> DestroyEnvironmentResponse:
        """The answer is always read back from the database, so every caller gets the same."""
        if environment := self._live.get(environment_id):
            _owned(auth, environment.stored_row)
            await environment.destroy(order)
        row = _owned(auth, await self._database.transact(environments.get, environment_id))
        if row.state != State.STOPPED:
            raise not_running(row)
        manifest = await self._database.transact(environments.manifest, environment_id)
        usage = Usage(
            environment_id=environment_id,
            runtime_seconds=row.runtime_seconds(self._services.clock()),
            command_count=row.command_count,
            resource_class=row.resource_class,
            usage_estimated=row.estimate_reason is not None,
        )
        return DestroyEnvironmentResponse(
            destroyed=environment_id,
            environment_id=environment_id,
            state=row.state,
            usage=usage,
            artifacts_lost=row.artifacts_lost,
            **dict(manifest),
        )

    async def of_user(self, user_id: str, include_finished: bool) -> list[EnvironmentStatus]:
        rows = await self._database.transact(environments.of_user, user_id, include_finished)
        return [self._with_activity(row).detail(self._services.clock()) for row in rows]

    async def page(self, query: EnvironmentQuery) -> EnvironmentPage:
        rows = await self._database.transact(environments.page, query)
        now, shown = self._services.clock(), rows[: query.limit]
        return EnvironmentPage(
            environments=[self._with_activity(row).detail(now) for row in shown],
            next_before_id=shown[-1].environment_id if len(rows) > len(shown) else None,
        )

    async def save_activity(self) -> None:
        if rows := [environment.row for environment in self._live.values()]:
            await self._database.transact(environments.save_activity, rows)

    def retry_uploads(self) -> None:
        for environment in self._live.values():
            environment.retry_upload()

    def _with_activity(self, row: EnvironmentRow) -> EnvironmentRow:
        environment = self._live.get(row.environment_id)
        return environment.row if environment and row.state == State.RUNNING else row

    def _add(self, row: EnvironmentRow, *, is_new: bool) -> None:
        environment = self._live[row.environment_id] = Environment(
            self._services, row, is_new=is_new
        )
        if self._nursery:
            self._nursery.start_soon(self._keep, environment)

    async def _keep(self, environment: Environment) -> None:
        environment_id = environment.stored_row.environment_id
        structlog.contextvars.clear_contextvars()
        structlog.contextvars.bind_contextvars(environment_id=environment_id)
        await self._supervisor.supervise(Child("environment", environment.run), may_give_up=False)
        del self._live[environment_id]
        self._reaper.add(environment_id)


def _owned(auth: AuthContext, row: EnvironmentRow | None) -> EnvironmentRow:
    if row is None:
        raise errors.EnvironmentNotFound("environment_id: there is no such environment")
    if row.user_id != auth.user_id:
        raise errors.NotOwner("environment_id: the environment belongs to another user")
    structlog.contextvars.bind_contextvars(**{**row.log_fields(), "thread_id": auth.thread_id})
    return row
