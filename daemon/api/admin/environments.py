"""The routes that look at or end any user's environments."""

from gateway_client.contract.admin import environments as models
from gateway_client.contract.admin import routes
from gateway_client.contract.environments import DestroyOptions, State
from gateway_client.contract.errors import Conflict
from gateway_client.contract.fields import EnvironmentRequest
from supervisor.model.calls import Call, Handlers
from supervisor.model.rows import StopOptions
from supervisor.store import audit, environments
from supervisor.tree.control_plane import ControlPlane

handlers = Handlers[ControlPlane]()


@handlers.add(routes.RESOURCE_USAGE)
async def resource_usage(
    plane: ControlPlane, call: Call, request: models.OneEnvironment
) -> models.MeasuredResources:
    environment = await plane.manager.live(request.environment_id)
    named = EnvironmentRequest(environment_id=request.environment_id)
    measured = await environment.call(lambda tools: tools.measure(call, named), is_activity=False)
    return models.MeasuredResources(**dict(measured))


@handlers.add(routes.RETRY)
async def retry(plane: ControlPlane, call: Call, request: models.RetryRequest) -> models.Destroyed:
    row = await plane.manager.get(request.environment_id)
    if row.state not in (State.STOPPING_FAILED, State.STOPPING, State.STOPPED):
        raise Conflict(f"the environment is {row.state}, and has no upload to retry")
    *_, last = await plane.services.database.read(environments.load, request.environment_id)
    asked = request.allow_partial
    options = DestroyOptions(
        output_paths=request.output_paths or last.owners_paths,
        allow_partial=last.options.allow_partial if asked is None else asked,
    )
    return await _end(plane, call, request.environment_id, options, bool(request.output_paths))


@handlers.add(routes.DESTROY)
async def destroy(
    plane: ControlPlane, call: Call, request: models.ForceDestroyRequest
) -> models.Destroyed:
    *_, last = await plane.services.database.read(environments.load, request.environment_id)
    options = DestroyOptions(
        output_paths=last.owners_paths,
        persist_outputs=not request.skip_upload,
        force_destroy=True,
    )
    return await _end(plane, call, request.environment_id, options, is_narrowed=False)


@handlers.add(routes.CLEANUP)
async def cleanup(
    plane: ControlPlane, call: Call, request: models.CleanupRequest
) -> models.CleanupReport:
    report = await plane.cleaner.run_now(request.older_than_seconds, request.dry_run)
    found = report.model_dump(include={"idle", "orphans", "retried"})
    await plane.services.database.write(audit.record, call.audit_event, **found)
    return report


async def _end(
    plane: ControlPlane, call: Call, environment_id: str, options: DestroyOptions, is_narrowed: bool
) -> models.Destroyed:
    event = call.audit_event
    stop = StopOptions(options=options, given=event, is_imposed=True, is_narrowed=is_narrowed)
    ended = await plane.manager.destroy(environment_id, stop)
    await plane.services.database.write(
        audit.record_once, event, artifacts_lost=ended.artifacts_lost
    )
    return models.Destroyed(**dict(ended))
