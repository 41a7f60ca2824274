"""Runs the benchmarks that are named, or those that need no cluster. A missed target fails it."""

import asyncio
import itertools
import os
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from benchmarks import (
    bursts,
    calls,
    creation,
    history,
    load,
    many_files,
    peers,
    sleepers,
    snapshots,
    transfers,
)
from benchmarks.e2b import sdk_commands
from benchmarks.egress import OPEN_RANGES, proxy_speed
from benchmarks.exec_call import pod_command_latency
from benchmarks.gateway import gateway_growth, store_artifacts
from benchmarks.other_ways import other_ways_to_run
from benchmarks.previews import preview_speed
from benchmarks.repository import repository_turn
from benchmarks.scaling import admin_lists, scaling_daemon, tools_and_turns
from benchmarks.terminals import keystrokes
from benchmarks.timing import CHARTED, flush_times, print_times
from benchmarks.workdirs import workdir_start
from tests.harness.cluster import Namespace, PodDaemon
from tests.harness.daemon import Daemon
from tests.harness.installs import CHECKOUT, Account
from tests.harness.minio import Minio
from tests.harness.postgres import Postgres

Verdicts = AsyncIterator[bool]

CHART = CHECKOUT / "docs/performance.png"


def daemon(minio: Minio, **settings: object) -> Daemon:
    peers.python()
    own = {"images.default": peers.IMAGE, "skills.root": None, **creation.SETTINGS, **settings}
    return Daemon("podman", minio.settings() | own, Account())


async def beside_peers(minio: Minio) -> Verdicts:
    with daemon(minio) as service, peers.sandboxes(service) as peer:
        for part in (calls.commands, calls.small_files, creation.creation):
            async for is_met in part(service, peer):
                yield is_met
        async for is_met in creation.destruction(service):
            yield is_met
    peers.draw(CHARTED, CHART)


async def files(minio: Minio) -> Verdicts:
    with daemon(minio) as service:
        async for is_met in transfers.transfers(service, minio):
            yield is_met


async def under_load(minio: Minio) -> Verdicts:
    with daemon(minio, **load.SETTINGS) as crowded, daemon(minio) as quiet:
        async for is_met in load.load(crowded, quiet):
            yield is_met


async def with_history(minio: Minio) -> Verdicts:
    with daemon(minio) as old, daemon(minio) as new:
        async for is_met in history.history(old, new):
            yield is_met


async def console(minio: Minio) -> Verdicts:
    with daemon(minio) as old, daemon(minio) as new:
        async for is_met in history.console(old, new):
            yield is_met


async def features(minio: Minio) -> Verdicts:
    with daemon(minio, **OPEN_RANGES) as service:
        for part in (other_ways_to_run, proxy_speed, workdir_start):
            yield await part(service)


async def interactive(minio: Minio) -> Verdicts:
    with daemon(minio, **OPEN_RANGES) as service:
        for part in (keystrokes, preview_speed):
            yield await part(service)


async def forks(minio: Minio) -> Verdicts:
    with daemon(minio, **snapshots.SETTINGS) as service:
        async for is_met in snapshots.snapshots_and_forks(service, minio):
            yield is_met


async def e2b(minio: Minio) -> Verdicts:
    with Daemon("podman", minio.settings(), Account()) as service:
        async for is_met in sdk_commands(service):
            yield is_met


async def gateway(minio: Minio) -> Verdicts:
    artifacts = store_artifacts(minio)
    with Postgres() as postgres:
        yield await gateway_growth(postgres.new_database, minio, artifacts)
    urls = (f"sqlite:///{minio.folder}/{number}.db" for number in itertools.count())
    yield await gateway_growth(urls.__next__, minio, artifacts)


async def repository(minio: Minio) -> Verdicts:
    with daemon(minio) as service:
        yield await repository_turn(service, minio, is_kept=False)


async def kept_turn(minio: Minio) -> Verdicts:
    with daemon(minio) as service:
        yield await repository_turn(service, minio, is_kept=True)


async def burst(minio: Minio) -> Verdicts:
    with daemon(minio, **bursts.SETTINGS) as service, peers.sandboxes(service) as peer:
        async for is_met in bursts.bursts(service, peer):
            yield is_met


async def searches(minio: Minio) -> Verdicts:
    with daemon(minio) as service:
        async for is_met in many_files.searches(service):
            yield is_met


async def storing(minio: Minio) -> Verdicts:
    with daemon(minio) as service:
        yield await many_files.storing(service, minio)


async def paused(minio: Minio) -> Verdicts:
    with daemon(minio, **sleepers.SETTINGS) as crowded, daemon(minio) as empty:
        async for is_met in sleepers.sleepers(crowded, empty):
            yield is_met


async def scaling(_: Minio) -> Verdicts:
    """On the directory store, which takes less time for each file than MinIO."""
    with scaling_daemon() as service:
        async for is_met in tools_and_turns(service):
            yield is_met
    with scaling_daemon() as small, scaling_daemon() as large:
        yield await admin_lists(small, large)


async def kubernetes(minio: Minio) -> Verdicts:
    """On the cluster that KUBECONFIG names, with no relay in between and the default helper."""
    direct = {"kubernetes.kubeconfig": os.environ["KUBECONFIG"], "kubernetes.helper_cpu": 0.25}
    with (
        Namespace() as namespace,
        PodDaemon(namespace, minio.settings() | creation.SETTINGS | direct) as pods,
    ):
        yield await pod_command_latency(pods)
        async for is_met in creation.creation(pods, None):
            yield is_met


ON_ONE_HOST = (
    *(beside_peers, files, under_load, with_history, console, features),
    *(interactive, forks, e2b, gateway, repository),
    *(kept_turn, burst, searches, storing, paused, scaling),
)
BENCHMARKS = {each.__name__: each for each in (*ON_ONE_HOST, kubernetes)}


async def run(names: list[str]) -> bool:
    print_times("The disk", {"fdatasync": flush_times()})
    with tempfile.TemporaryDirectory() as folder, Minio(Path(folder)) as store:
        return all([is_met for name in names async for is_met in BENCHMARKS[name](store)])


if unknown := set(sys.argv[1:]) - BENCHMARKS.keys():
    sys.exit(f"there is no benchmark {min(unknown)}; there are {', '.join(BENCHMARKS)}")
sys.exit(not asyncio.run(run(sys.argv[1:] or [each.__name__ for each in ON_ONE_HOST])))
