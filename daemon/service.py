"""Builds the daemon from its config, and lists the children of the supervision tree."""

import signal
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import structlog
import trio

from daemon.auth import Authenticator
from daemon.config import Config, ConfigError
from daemon.http.admin import admin_app
from daemon.http.edge import Edge
from daemon.http.server import bind, serve_http, url_of
from daemon.http.tools import ToolRoutes
from daemon.logs import configure_logs
from gateway_client.contract.errors import ExecServiceError
from runtime.backend import Backend, Limit
from runtime.local.backend import LocalBackend
from runtime.local.bubblewrap import BubblewrapEngine
from runtime.local.podman import PodmanEngine
from runtime.local.podman_service import PrivatePodmanService
from runtime.probe import enforced_limits
from supervisor.clock import wall_clock
from supervisor.environments.admission import Policy
from supervisor.environments.lifecycle import Services
from supervisor.environments.manager import ResourceManager
from supervisor.objects.directory import DirectoryStore
from supervisor.objects.settings import ObjectStorageSettings
from supervisor.objects.store import ObjectStore
from supervisor.readiness import ReadinessMonitor
from supervisor.reaper import Reaper
from supervisor.store.database import open_database
from supervisor.tree import Child, Supervisor
from workers.health import check_health
from workers.heartbeat import save_activity
from workers.nonce_gc import collect_nonces

log = structlog.get_logger()


async def run_service(config: Config, *, is_dev: bool, on_ready: Callable[[str], None]) -> None:
    """Serve until SIGTERM or SIGINT. `on_ready` gets the URL once connections are accepted."""
    secrets = (config.auth.hmac_secret, config.auth.admin_token, config.object_storage.secret_key)
    configure_logs(config.logging, [each.get_secret_value() for each in secrets if each])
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
    database = await stack.enter_async_context(open_database(config.storage.path))
    listening = stack.enter_context(bind(config.server))
    objects = await stack.enter_async_context(open_object_store(config.object_storage))
    backend = await stack.enter_async_context(open_backend(config, database.instance_id, is_dev))
    await backend.check()
    enforced = await enforced_limits(backend, config.images.default)
    if complaint := unenforced_limits(config, enforced):
        if not is_dev:
            raise ConfigError(complaint)
        log.warning(complaint, operation="startup")

    storage, local = config.object_storage, config.local
    services = Services(database, objects, backend, wall_clock, config.limits, storage)
    policy = Policy(
        config.resource_classes,
        config.images,
        config.limits,
        storage,
        local.max_envs_per_user,
        local.max_global_envs,
    )
    monitor = ReadinessMonitor(database, objects, storage, backend, enforced)
    reaper = Reaper(backend)
    manager = ResourceManager(services, policy, monitor, reaper, supervisor)
    await manager.recover()
    authenticator = Authenticator(config.auth, database, wall_clock)
    edge = Edge(
        ToolRoutes(authenticator, manager, wall_clock),
        admin_app(authenticator, manager, monitor, database, wall_clock),
        max_tool_body_bytes=config.limits.max_body_bytes,
    )
    # They stop from the bottom up: requests drain first, and the reaper finishes last.
    children = [
        Child("reaper", reaper.run),
        Child("environments", manager.run),
        Child("heartbeat", partial(save_activity, manager)),
        Child("health", partial(check_health, monitor, manager)),
        Child("nonce_gc", partial(collect_nonces, database, wall_clock)),
        Child("http", partial(serve_http, edge, listening, config.server)),
    ]
    return children, url_of(listening)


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
