"""Builds the daemon from its config, and lists the children of the supervision tree."""

import signal
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import prometheus_client
import structlog
import trio

from daemon.auth import Authenticator
from daemon.config import Config, ConfigError
from daemon.http.admin.app import admin_app
from daemon.http.edge import Edge
from daemon.http.server import bind, serve_http, url_of
from daemon.http.streams import StreamRoutes
from daemon.http.tls import server_context
from daemon.http.tools import ToolRoutes
from daemon.logs import configure_logs
from gateway_client.contract.errors import BackendUnavailable, ComputeUnavailable, ExecServiceError
from runtime.backend import Backend, Limit
from runtime.local.backend import LocalBackend
from runtime.local.bubblewrap import BubblewrapEngine
from runtime.local.podman import PodmanEngine
from runtime.local.podman_service import PrivatePodmanService
from runtime.probe import enforced_limits
from supervisor.clock import wall_clock
from supervisor.control_plane import ControlPlane
from supervisor.environments.lifecycle import Services
from supervisor.objects.directory import DirectoryStore
from supervisor.objects.metered import MeteredStore
from supervisor.objects.settings import ObjectStorageSettings
from supervisor.objects.store import ObjectStore
from supervisor.placement.fleet import Fleet, Site
from supervisor.store import environments
from supervisor.store.backups import Backups
from supervisor.store.database import Database, open_database
from supervisor.tree import Child, Supervisor
from workers.children import children_of
from workers.pool_upkeep import empty_pools_at_exit
from workers.systemd import notify_systemd

log = structlog.get_logger()


async def run_service(config: Config, *, is_dev: bool, on_ready: Callable[[str], None]) -> None:
    """Serve until SIGTERM or SIGINT. `on_ready` gets the URL once connections are accepted."""
    secrets = (config.auth.hmac_secret, config.auth.admin_token, config.object_storage.secret_key)
    configure_logs(config.logging, [each.get_secret_value() for each in secrets if each])
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    if not is_dev:
        require_real_sandbox(config)
    stop = trio.Event()
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:

        async def stop_on_signal() -> None:
            await anext(signals)
            log.info("stopping; sandboxes keep running", operation="shutdown")
            stop.set()

        async with AsyncExitStack() as stack:
            supervisor = Supervisor(config.supervisor)
            try:
                children, url = await _assemble(stack, config, supervisor, is_dev)
            except ExecServiceError as error:
                raise ConfigError(error.message) from None
            log.info("listening", operation="startup", status="ok", url=url)
            on_ready(url)
            await supervisor.run([Child("signals", stop_on_signal), *children], stop)


async def _assemble(
    stack: AsyncExitStack, config: Config, supervisor: Supervisor, is_dev: bool
) -> tuple[list[Child], str]:
    tls = server_context(config.server.tls) if config.server.tls else None
    database = await stack.enter_async_context(open_database(config.storage.path))
    listening = stack.enter_context(bind(config.server))
    objects = await stack.enter_async_context(open_object_store(config.object_storage))
    await _find_workspaces(config, database)
    backend = await stack.enter_async_context(open_backend(config, database.instance_id, is_dev))
    site = _local_site(config, backend, is_dev)
    await _try_out(site, database)
    fleet = Fleet(database, [site])
    services = Services(
        database, MeteredStore(objects), fleet, wall_clock, config.limits, config.object_storage
    )
    plane = ControlPlane(services, config.rules, supervisor)
    await plane.recover()
    authenticator = Authenticator(config.auth, database, wall_clock)
    edge = Edge(
        ToolRoutes(authenticator, plane),
        StreamRoutes(authenticator, plane),
        admin_app(authenticator, plane, Backups(database, config.storage, wall_clock)),
        max_tool_body_bytes=config.limits.max_body_bytes,
    )
    # They stop from the bottom up, so requests drain while the control plane still works.
    children = [
        *children_of(plane),
        *([Child("spares", partial(empty_pools_at_exit, plane.pools, plane.registry))] * is_dev),
        Child("http", partial(serve_http, edge, listening, config.server, tls)),
        Child("systemd", notify_systemd),
    ]
    return children, url_of(listening, config.server)


async def _find_workspaces(config: Config, database: Database) -> None:
    """Workspaces that are only out of sight must not be written off as lost."""
    own = config.local.runtime_root / database.instance_id
    rows = await database.transact(environments.unfinished)
    if any(row.started_at for row in rows) and not own.is_dir():
        raise ConfigError(
            f"local.runtime_root: users' workspaces should be in {own}, which is not there."
            " Mount it or change the setting back; or make that folder, to give them up"
        )
    for other in {found.parent for found in own.parent.glob("*/env_*")} - {own}:
        log.warning(f"{other} holds sandboxes of another database", operation="startup")


class _LimitsNotHeld(BackendUnavailable):
    pass


def _local_site(config: Config, backend: Backend, is_dev: bool) -> Site:
    async def trial() -> frozenset[Limit]:
        enforced = await enforced_limits(backend, config.images.default)
        if complaint := unenforced_limits(config, enforced):
            if not is_dev:
                raise _LimitsNotHeld(complaint)
            log.warning(complaint, operation="startup")
        return enforced

    local = config.local
    if local.default_egress_policy == "allow":
        log.warning("local.default_egress_policy: sandboxes have no network", operation="startup")
    return Site(
        backend,
        trial,
        capacity=local.max_global_envs,
        gpus=local.gpus,
        priority=local.priority,
        cost_per_cpu_hour=local.cost_per_cpu_hour,
    )


async def _try_out(site: Site, database: Database) -> None:
    """A backend that fails stops the start, unless users' results are waiting on it.

    A full disk, for one, is mended by collecting those.
    """
    try:
        await site.check()
    except ComputeUnavailable as error:
        rows = await database.transact(environments.unfinished)
        if isinstance(error, _LimitsNotHeld) or not any(row.user_id for row in rows):
            raise


@asynccontextmanager
async def open_object_store(settings: ObjectStorageSettings) -> AsyncIterator[ObjectStore]:
    if settings.backend == "directory":
        yield DirectoryStore(settings.directory)
        return
    from supervisor.objects.s3 import open_s3  # Importing botocore takes a third of a second.

    async with open_s3(settings) as store:
        yield store


@asynccontextmanager
async def open_backend(config: Config, instance_id: str, is_dev: bool) -> AsyncIterator[Backend]:
    local, image = config.local, config.images.default
    if local.runtime == "process":
        yield LocalBackend(local, instance_id, BubblewrapEngine())
    elif is_dev and local.podman_socket is None:
        async with PrivatePodmanService() as service:
            yield LocalBackend(local, instance_id, PodmanEngine(service, instance_id, image))
    else:
        engine = PodmanEngine(local.podman_socket_or_default, instance_id, image)
        yield LocalBackend(local, instance_id, engine)


def require_real_sandbox(config: Config) -> None:
    if config.local.runtime == "process" and not config.local.allow_process_sandbox:
        raise ConfigError(
            "local.runtime: process is for development; use podman,"
            " or set local.allow_process_sandbox: true"
        )


def unenforced_limits(config: Config, enforced: frozenset[Limit]) -> str | None:
    missing = ", ".join(sorted(set(Limit) - enforced - config.local.accept_unenforced_limits))
    if not missing:
        return None
    return (
        f"sandboxes on this host are not held to these limits: {missing}. Use rootful Podman, or"
        " rootless Podman on cgroup v2 with those controllers delegated, or accept it with"
        f" local.accept_unenforced_limits: [{missing}]"
    )
