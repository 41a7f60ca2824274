"""Runs the benchmarks that are named, or all of them, and fails if a target is missed."""

import asyncio
import itertools
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.creation import SETTINGS, creation_latency
from benchmarks.gateway import gateway_growth, store_artifacts
from benchmarks.latency import command_latency
from benchmarks.memory import GIB, round_trip_growth
from benchmarks.timing import meets
from tests.harness.daemon import Daemon
from tests.harness.minio import Minio
from tests.harness.postgres import Postgres


def podman(minio: Minio) -> Iterator[bool]:
    with Daemon("podman", minio.settings() | SETTINGS) as service:
        yield asyncio.run(command_latency(service))
        yield asyncio.run(creation_latency(service))
    print("\nGrowth of the daemon's peak memory, MB")
    for direction, growth in round_trip_growth(minio, "podman", GIB).items():
        yield meets(f"1 GiB {direction}", growth / 1e6, 150)


def gateway(minio: Minio) -> Iterator[bool]:
    artifacts = store_artifacts(minio)
    with Postgres() as postgres:
        yield asyncio.run(gateway_growth(postgres.new_database, minio, artifacts))
    files = (f"sqlite:///{minio.folder}/{number}.db" for number in itertools.count())
    yield asyncio.run(gateway_growth(files.__next__, minio, artifacts))


BENCHMARKS = {each.__name__: each for each in (podman, gateway)}

if unknown := set(sys.argv[1:]) - BENCHMARKS.keys():
    sys.exit(f"there is no benchmark {min(unknown)}; there are {', '.join(BENCHMARKS)}")
with tempfile.TemporaryDirectory() as folder, Minio(Path(folder)) as store:
    met = [each for name in sys.argv[1:] or BENCHMARKS for each in BENCHMARKS[name](store)]
sys.exit(not all(met))
