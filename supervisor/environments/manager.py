"""The ResourceManager admits environments and looks them up. Their own tasks do the rest."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import structlog
import trio
from prometheus_client import Counter

from gateway_client.contract import environments as contract
from gateway_client.contract import errors, tools
from gateway_client.contract.admin.environments import (
    EnvironmentDetail,
)
from gateway_client.contract.auth import Principal
from gateway_client.contract.environments import DestroyEnvironmentResponse, State
from gateway_client.contract.fields import EnvironmentRequest
from gateway_client.contract.snapshots import ResumeEnvironmentRequest
from runtime.backends.base import ImageMissing
from supervisor.environments import specs
from supervisor.environments.admission import Admission, Admitted
from supervisor.environments.environment import Environment, not_running
from supervisor.environments.queue import AdmissionQueue
from supervisor.environments.registry import Registry
from supervisor.environments.resumer import Resumer
from supervisor.environments.services import Services
from supervisor.environments.specs import EnvironmentSpec
from supervisor.environments.task.warm import WarmSandboxUnfit
from supervisor.health.readiness import ReadinessMonitor
from supervisor.images.registry import ImageRegistry
from supervisor.model import states
from supervisor.model.calls import IN_PROCESS, Call, Caller, Handlers, Operator
from supervisor.model.idempotency import IdempotencyKey
from supervisor.model.images import Image
from supervisor.model.rows import EnvironmentRow, StopOptions
from supervisor.model.snapshots import SnapshotRow
from supervisor.placement.fair_share import Demand, Line
from supervisor.store import environments, snapshots

_CLEANUP_SECONDS = 3
_NOT_FOUND = "environment_id: there is no such environment"

_CREATES = Counter(
    "exec_service_create_environment",
    "Requests to create. The status is success, or the error's code.",
    ["status", "backend_type", "resource_class"],
)
DESTROYS = Counter("exec_service_destroy_environment", "Requests to destroy.", ["status"])
_CLAIMS = Counter(
    "exec_service_warm_pool_acquire", "Tries for a warm sandbox: hit, miss or unfit.", ["status"]
)


class ResourceManager:
    """`look_up` is the check of ownership. The other methods take an id that has passed it."""

    handlers = Handlers["ResourceManager"]()

    def __init__(
        self,
        services: Services,
        admission: Admission,
        queue: AdmissionQueue,
        registry: Registry,
        monitor: ReadinessMonitor,
        images: ImageRegistry,
        resumer: Resumer,
    ) -> None:
        self.services = services
        self._database = services.database
        self._clock = services.clock
        self._admission = admission
        self._queue = queue
        self._registry = registry
        self._readiness = monitor
        self._images = images
        self._resumer = resumer

    @handlers.add(tools.CREATE_ENVIRONMENT)
    async def create_environment(
        self, call: Call, request: contract.CreateEnvironmentRequest
    ) -> contract.CreateEnvironmentResponse:
        admitted = await self.create(call.principal, request, call.key, caller=call.caller)
        return self.as_created(admitted)

    def as_created(self, admitted: Admitted) -> contract.CreateEnvironmentResponse:
        """The answer to the request that was admitted."""
        row = admitted.row
        derived = {
            "status": row.state.lower(),
            "from_warm_pool": row.warm_last_used_at is not None,
            "reused": admitted.how == "joined",
        }
        return contract.CreateEnvironmentResponse.model_validate(
            dict(row) | derived | self._image_facts(row)
        )

    @handlers.add(tools.GET_ENVIRONMENT_STATUS)
    async def status(self, _: Call, request: EnvironmentRequest) -> contract.EnvironmentStatus:
        return self.detail(await self.get(request.environment_id))

    @handlers.add(tools.DESTROY_ENVIRONMENT)
    async def destroy_environment(
        self, call: Call, request: contract.DestroyEnvironmentRequest
    ) -> DestroyEnvironmentResponse:
        stop = StopOptions(options=request, given=call.audit_event)
        return await self.destroy(request.environment_id, stop)

    @handlers.add(tools.LIST_ENVIRONMENTS)
    async def of_user(
        self, call: Call, request: contract.ListEnvironmentsRequest
    ) -> contract.ListEnvironmentsResponse:
        user_id = call.principal.user_id
        rows = await self._database.read(environments.of_user, user_id, request.include_finished)
        details = [self.detail(row) for row in rows]
        return contract.ListEnvironmentsResponse(environments=details)

    async def create(
        self,
        principal: Principal,
        request: contract.CreateEnvironmentRequest,
        key: IdempotencyKey | None = None,
        *,
        is_free: bool = False,
        caller: Caller = IN_PROCESS,
    ) -> Admitted:
        """Return once it runs. `key` is the request's own, if the caller has worked it out."""
        key = key or IdempotencyKey.of(principal, tools.CREATE_ENVIRONMENT.path, request)
        is_known = request.resource_class in self.services.catalogue.resource_classes
        class_label = request.resource_class if is_known else "unknown"
        try:
            snapshot = None
            if request.snapshot_id:
                snapshot = await self._database.read(
                    snapshots.owned, principal.user_id, request.snapshot_id
                )
            build_spec = partial(
                specs.build_spec, self.services, principal, request, key, is_free, snapshot
            )
            image = self._image_for(request, snapshot)
            try:
                admitted = await self._create_on(image, build_spec, caller)
            except ImageMissing as error:
                # Someone may have deleted a pattern's image from the backend since it was pulled.
                if image.is_pending or not await self._images.forget(image, error.message):
                    raise
                image = self._image_for(request, snapshot)
                admitted = await self._create_on(image, build_spec, caller)
        except errors.ExecServiceError as error:
            _CREATES.labels(error.code, "none", class_label).inc()
            raise
        _bind_log_fields(principal, admitted.row)
        _CREATES.labels("success", admitted.row.backend_type, class_label).inc()
        return admitted

    async def look_up(self, principal: Principal, environment_id: str) -> EnvironmentRow:
        """Return the row if the principal may reach it, and add its fields to this task's log."""
        row = await self.get(environment_id)
        if not isinstance(principal, Operator):
            # To users, a warm sandbox does not exist.
            if row.user_id is None:
                raise errors.EnvironmentNotFound(_NOT_FOUND)
            if row.user_id != principal.user_id:
                raise errors.NotOwner("environment_id: the environment belongs to another user")
        _bind_log_fields(principal, row)
        return row

    async def get(self, environment_id: str) -> EnvironmentRow:
        """Return the row, with the activity that has not been stored yet."""
        if environment := self._registry.get(environment_id):
            return environment.row
        if row := await self._database.read(environments.get, environment_id):
            return row
        raise errors.EnvironmentNotFound(_NOT_FOUND)

    async def live(self, environment_id: str) -> Environment:
        """Return the environment, or raise EnvironmentNotRunning if it has finished."""
        if environment := await self._registry.find(environment_id):
            return environment
        raise not_running(await self.get(environment_id))

    async def destroy(self, environment_id: str, stop: StopOptions) -> DestroyEnvironmentResponse:
        """Stop the environment, and return its results and usage. It may have finished already."""
        try:
            if environment := await self._registry.find(environment_id):
                environment.stored_row.require_publishing_for(stop.options.output_paths)
                if environment.state in states.WARM:
                    write, now = self._database.write, self._clock()
                    environment.update(await write(environments.retire, environment_id, now))
                await environment.destroy(stop)
            response = await self._outcome(environment_id)
        except errors.ExecServiceError as error:
            DESTROYS.labels(error.code).inc()
            raise
        DESTROYS.labels("success").inc()
        return response

    async def once_started(self, admitted: Admitted) -> Admitted:
        """Wait until it has started, and return it as it then is. Raises if it has failed to."""
        environment = self._registry.get(admitted.row.environment_id)
        if environment and environment.state in (State.CREATING, State.WARM_BINDING):
            await environment.started.wait()
        row = await self.get(admitted.row.environment_id)
        if row.state == State.FAILED:
            raise errors.ComputeUnavailable(f"the environment failed to start: {row.error}")
        return replace(admitted, row=row)

    def _image_for(
        self, request: contract.CreateEnvironmentRequest, snapshot: SnapshotRow | None
    ) -> Image:
        if snapshot is None:
            return self._images.resolve(request.image_ref)
        if request.image_ref and self._images.resolve(request.image_ref).name != snapshot.image:
            raise errors.InvalidRequest(f"image_ref: the snapshot was taken on {snapshot.image}")
        return self._images.resolve_for(snapshot)

    async def _create_on(
        self, image: Image, build_spec: Callable[[Image], EnvironmentSpec], caller: Caller
    ) -> Admitted:
        spec = build_spec(image)  # Nothing is pulled for a request that would be refused.
        async with self._images.using(image, spec.principal.user_id, caller) as ready:
            spec = spec if ready is image else build_spec(ready)
            try:
                return await self._create(spec, caller, may_claim=True)
            except WarmSandboxUnfit:
                _CLAIMS.labels("unfit").inc()
                return await self._create(spec, caller, may_claim=False)

    async def _create(self, spec: EnvironmentSpec, caller: Caller, may_claim: bool) -> Admitted:
        admitted = None
        if spec.request.runtime_scope_id:
            await self._await_cleanup(spec)
        outage = None if spec.request.workdir_id else await self._readiness.object_storage_outage()
        if outage:
            admitted = await self._database.write(self._admission.existing, spec)
            if admitted is None:
                raise errors.ObjectStorageUnavailable(outage)
        attempt = partial(self._admit, spec, may_claim)
        admitted = admitted or await self._queue.admit(spec, caller, attempt)
        admitted = await self.once_started(admitted)
        environment = await self._registry.find(admitted.row.environment_id)
        if environment and admitted.how == "joined":
            await self._join(environment, spec, caller)
            return replace(admitted, row=environment.row)
        return admitted

    async def _join(self, environment: Environment, spec: EnvironmentSpec, caller: Caller) -> None:
        waiting = spec.request.model_dump(include={"wait_seconds", "waited_seconds"})
        resume = ResumeEnvironmentRequest(environment_id=environment.row.environment_id, **waiting)
        try:
            await self._resumer.resume(environment, spec.principal, resume, caller)
            await environment.call(lambda running: running.file_sync.supply(spec.launch.inputs))
        except errors.EnvironmentNotRunning as error:
            raise errors.ComputeUnavailable(
                f"the scope's environment just ended: {error}"
            ) from None

    async def _await_cleanup(self, spec: EnvironmentSpec) -> None:
        """Wait a moment for the scope's last cleanup, so that a quick one causes no refusal."""
        scope = (spec.principal.user_id, spec.request.runtime_scope_id)
        for each in self._registry:
            if (each.stored_row.user_id, each.stored_row.runtime_scope_id) == scope:
                with trio.move_on_after(_CLEANUP_SECONDS):
                    await each.until_at_rest()

    async def _admit(
        self, spec: EnvironmentSpec, may_claim: bool, line: Line, demand: Demand
    ) -> Admitted:
        admitted = await self._database.write(self._admission.admit, spec, may_claim, line, demand)
        for row in admitted.evicted:
            self._registry.reassign(row)
        if admitted.how == "claimed":
            _CLAIMS.labels("hit").inc()
            self._registry.reassign(admitted.row)
        elif admitted.how == "inserted":
            _CLAIMS.labels("miss").inc()
            self._registry.add(admitted.row)
        return admitted

    async def _outcome(self, environment_id: str) -> DestroyEnvironmentResponse:
        """Read back from the database, so that a repeated destroy gets the same answer."""
        row, manifest = await self._database.read(environments.with_manifest, environment_id)
        if row is None:
            raise errors.EnvironmentNotFound(_NOT_FOUND)
        if row.state != State.STOPPED:
            raise not_running(row)
        usage = contract.Usage(
            environment_id=environment_id,
            runtime_seconds=row.runtime_seconds(self._clock()),
            command_count=row.command_count,
            resource_class=row.resource_class,
            usage_estimated=row.stop_reason == "lost",
        )
        return DestroyEnvironmentResponse(
            destroyed=environment_id,
            environment_id=environment_id,
            state=row.state,
            usage=usage,
            artifacts_lost=row.artifacts_lost,
            **dict(manifest),
        )

    def detail(self, row: EnvironmentRow) -> EnvironmentDetail:
        """The row as the API shows it, with what only its live environment knows."""
        return self._current(row).detail(self._clock()).model_copy(update=self._image_facts(row))

    def _image_facts(self, row: EnvironmentRow) -> dict[str, object]:
        """The fields that only a live environment's sandbox knows."""
        environment = self._registry.get(row.environment_id)
        if not (environment and (sandbox := environment.sandbox)):
            return {}
        return {"working_dir": sandbox.working_dir, "is_root": sandbox.spec.is_root}

    def _current(self, row: EnvironmentRow) -> EnvironmentRow:
        """Add the activity that has not been stored yet."""
        environment = self._registry.get(row.environment_id)
        return environment.row if environment and row.state == State.RUNNING else row


def _bind_log_fields(principal: Principal, row: EnvironmentRow) -> None:
    thread_id = row.thread_id if isinstance(principal, Operator) else principal.thread_id
    structlog.contextvars.bind_contextvars(**{**row.log_fields(), "thread_id": thread_id})
