"""Runs the benchmarks that are named, or those that need no cluster. A missed target fails it."""

import asyncio
import itertools
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.creation import SETTINGS, creation_latency
from benchmarks.egress import OPEN_RANGES, proxy_speed
from benchmarks.exec_call import pod_command_latency
from benchmarks.gateway import gateway_growth, store_artifacts
from benchmarks.latency import command_latency, other_ways_to_run
from benchmarks.memory import GIB, round_trip_growth
from benchmarks.timing import meets
from benchmarks.workdirs import workdir_start
from tests.harness.cluster import Namespace, PodDaemon
from tests.harness.daemon import Daemon
from tests.harness.installs import Account
from tests.harness.minio import Minio
from tests.harness.postgres import Postgres


def podman(minio: Minio) -> Iterator[bool]:
    with Daemon("podman", minio.settings() | SETTINGS | OPEN_RANGES, Account()) as service:
        yield asyncio.run(command_latency(service))
        yield asyncio.run(other_ways_to_run(service))
        yield asyncio.run(proxy_speed(service))
        yield asyncio.run(creation_latency(service))
    print("\nGrowth of the daemon's peak memory, MB")
    for direction, growth in round_trip_growth(minio, "podman", GIB).items():
        yield meets(f"1 GiB {direction}", growth / 1e6, 150)


def kubernetes(minio: Minio) -> Iterator[bool]:
    """On the cluster that KUBECONFIG names, with no relay in between and the default helper."""
    direct = {"kubernetes.kubeconfig": os.environ["KUBECONFIG"], "kubernetes.helper_cpu": 0.25}
    with (
        Namespace() as namespace,
        PodDaemon(namespace, minio.settings() | SETTINGS | direct) as pods,
    ):
        yield asyncio.run(pod_command_latency(pods))
        yield asyncio.run(creation_latency(pods))


def workdirs(minio: Minio) -> Iterator[bool]:
    with Daemon("podman", minio.settings(), Account()) as service:
        yield asyncio.run(workdir_start(service))


def gateway(minio: Minio) -> Iterator[bool]:
    artifacts = store_artifacts(minio)
    with Postgres() as postgres:
        yield asyncio.run(gateway_growth(postgres.new_database, minio, artifacts))
    files = (f"sqlite:///{minio.folder}/{number}.db" for number in itertools.count())
    yield asyncio.run(gateway_growth(files.__next__, minio, artifacts))


BENCHMARKS = {each.__name__: each for each in (podman, workdirs, gateway, kubernetes)}

if unknown := set(sys.argv[1:]) - BENCHMARKS.keys():
    sys.exit(f"there is no benchmark {min(unknown)}; there are {', '.join(BENCHMARKS)}")
names = sys.argv[1:] or ["podman", "workdirs", "gateway"]
with tempfile.TemporaryDirectory() as folder, Minio(Path(folder)) as store:
    met = [each for name in names for each in BENCHMARKS[name](store)]
sys.exit(not all(met))
