"""Builds the daemon from its config, and starts its supervision tree.

The tree reads from top to bottom in `_start` and `start_control_plane`. Children start in that
order and stop in reverse, so requests drain while the control plane still works.
"""

import gc
import resource
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack, closing
from functools import partial

import prometheus_client
import structlog
import trio

from daemon.api.admin.app import admin_app, admin_handlers
from daemon.api.auth import Authenticator
from daemon.api.budget import Budget
from daemon.api.e2b.hosts import E2bHosts
from daemon.api.e2b.requests import Service as E2bService
from daemon.api.e2b.route import E2bRoute
from daemon.api.e2b.timeouts import pause_at_timeouts
from daemon.api.edge import Edge
from daemon.api.invoke import Invoker
from daemon.api.mcp.route import McpRoute
from daemon.api.previews.listener import PreviewListener
from daemon.api.previews.route import PreviewRoute
from daemon.api.server import api_server
from daemon.api.sockets import SocketRoutes
from daemon.api.throttle import Throttle
from daemon.api.tools import ToolRoutes
from daemon.backends import check_backends, open_backends
from daemon.config import Config
from daemon.errors import ConfigError
from daemon.logs import configure_logs
from daemon.object_store import open_object_store, require_private
from gateway_client.contract.errors import ExecServiceError
from supervisor.environments.services import Services
from supervisor.model.clock import wall_clock
from supervisor.objects.directory import record_beside
from supervisor.objects.metered import MeteredStore
from supervisor.placement.fleet import Fleet
from supervisor.store import environments
from supervisor.store.database import open_database
from supervisor.tree.control_plane import ControlPlane
from supervisor.tree.supervisor import Child, Supervisor
from workers.backup_scrub import scrub_backups
from workers.cleanup import clean_up
from workers.health import check_health
from workers.heap_trim import trim_heap, use_one_heap
from workers.heartbeat import save_activity
from workers.nonce_gc import collect_nonces
from workers.pool_upkeep import empty_pools_at_exit, maintain_pools
from workers.queue import serve_queue
from workers.snapshot_upkeep import maintain_snapshots
from workers.store_sweep import sweep_store
from workers.systemd import notify_systemd
from workers.workdir_upkeep import maintain_workdirs

log = structlog.get_logger()


async def run_service(config: Config, *, is_dev: bool, on_ready: Callable[[str], None]) -> None:
    """Serve until SIGTERM or SIGINT. `on_ready` gets the URL once connections are accepted."""
    secrets = (config.auth.hmac_secret, config.auth.admin_token, config.object_storage.secret_key)
    configure_logs(config.logging, [each.get_secret_value() for each in secrets if each])
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    # Each of a sandbox's connections takes two descriptors, and shells often allow only 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))
    use_one_heap()
    supervisor = Supervisor(config.supervisor)
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:

        async def stop_on_signal() -> None:
            await anext(signals)
            log.info("stopping; sandboxes keep running", operation="shutdown")
            supervisor.stop_requested.set()

        # What `stack` holds has no task of its own, and is closed after the last child has stopped.
        async with AsyncExitStack() as stack, supervisor.running():
            supervisor.start(Child("signals", stop_on_signal))
            try:
                url = await _start(stack, config, supervisor, is_dev)
            except ExecServiceError as error:
                raise ConfigError(error.message) from None
            log.info("listening", operation="startup", status="ok", url=url)
            # Objects made at start-up live until the end, so the collector need not scan them.
            gc.freeze()
            # With start-up's high threshold, garbage would stay for minutes and fragment the heap.
            gc.set_threshold(700)
            on_ready(url)


async def _start(
    stack: AsyncExitStack, config: Config, supervisor: Supervisor, is_dev: bool
) -> str:
    """Open the daemon's resources, recover, and start the children. Return the URL."""
    secret = config.auth.hmac_secret.get_secret_value().encode()
    token = config.auth.admin_token.get_secret_value().encode()
    database = await stack.enter_async_context(open_database(config.storage.path, secret, token))
    server = stack.enter_context(closing(api_server(config.server)))
    previews = None
    if config.previews.enabled:
        previews = PreviewListener(config.previews, database.instance_id)
        stack.callback(previews.close)
    was_used = await database.read(environments.has_had_users)
    objects = await stack.enter_async_context(
        open_object_store(config.object_storage, record_beside(config.storage.path), was_used)
    )
    await require_private(objects, config.object_storage, is_dev)
    slots = await open_backends(stack, config, database, is_dev)
    for slot in slots:
        for name, run in slot.tasks.items():  # For Kubernetes: pod_watch and pod_trial.
            supervisor.start(Child(name, run, may_give_up=False))
    await check_backends(slots, database)
    services = Services(
        database,
        MeteredStore(objects),
        Fleet(database, slots),
        wall_clock,
        config.catalogue,
        config.limits,
        config.object_storage,
        config.workdirs,
        config.skills,
    )
    plane = ControlPlane(services, config.rules, supervisor)
    await plane.recover()
    throttle = Throttle(config.throttle)
    authenticator = Authenticator(config.auth, database, wall_clock)
    invoker = Invoker(plane, throttle, admin_handlers(authenticator, plane))
    tools = ToolRoutes(authenticator, invoker, config.limits.max_body_bytes)
    mcp = McpRoute(authenticator, invoker, plane, config.server.mcp_origins)
    admin = admin_app(authenticator, invoker, plane)
    sockets = SocketRoutes(authenticator, invoker, supervisor.stop_requested)
    e2b = E2bService(authenticator, invoker, plane, supervisor.stop_requested)
    budget = Budget(config.storage.path.parent)
    edge = Edge(tools, sockets, mcp, E2bRoute(e2b), admin, throttle, budget)
    start_control_plane(plane)
    supervisor.start(Child("e2b_pauses", partial(pause_at_timeouts, e2b)))
    supervisor.start(Child("backup_scrub", partial(scrub_backups, plane.backups)))
    if is_dev:
        supervisor.start(Child("pool_exit", partial(empty_pools_at_exit, plane)))
    if previews:
        plane.previews.origin_pattern = pattern = previews.origin_pattern
        route = PreviewRoute(config.previews, plane, pattern)
        hosts = E2bHosts(e2b, edge, route, config.previews.allow_public)
        supervisor.start(Child("previews", partial(previews.serve, hosts)))
        log.info("previews", operation="startup", status="ok", url=previews.url, origin=pattern)
    supervisor.start(Child("http", partial(server.serve, edge)))
    supervisor.start(Child("systemd", notify_systemd))
    return server.url


def start_control_plane(plane: ControlPlane) -> None:
    """Start the children that need no network. The reaper is first, so that it stops last."""
    start, services = plane.supervisor.start, plane.services
    start(Child("reaper", plane.reaper.run))
    # It has an `environment` child for each sandbox, which holds that one's channel and proxy.
    start(Child("environments", plane.registry.run))
    start(Child("queue", partial(serve_queue, plane.queue, plane.supervisor.stop_requested)))
    start(Child("image_jobs", partial(plane.images.runner.run, plane.supervisor.stop_requested)))
    start(Child("image_maintenance", plane.images.maintenance.run))
    start(Child("heartbeat", partial(save_activity, plane.registry)))
    start(Child("health", partial(check_health, plane.readiness, plane.cleaner)))
    start(Child("cleanup", partial(clean_up, plane.cleaner, plane.runs)))
    interval = plane.cleaner.settings.interval_seconds
    start(Child("snapshots", partial(maintain_snapshots, plane.snapshots, plane.pauses, interval)))
    start(Child("workdirs", partial(maintain_workdirs, plane.workdirs)))
    start(Child("warm_pools", partial(maintain_pools, plane.pools)))
    start(Child("store_sweep", partial(sweep_store, services)))
    start(Child("nonce_gc", partial(collect_nonces, services.database, services.clock)))
    start(Child("heap_trim", trim_heap))
