"""Runs every benchmark on Podman and MinIO, and fails if a target is missed."""

import asyncio
import tempfile
from pathlib import Path

from benchmarks.creation import SETTINGS, creation_latency
from benchmarks.latency import command_latency
from benchmarks.memory import GIB, round_trip_growth
from benchmarks.timing import meets
from tests.harness.daemon import Daemon
from tests.harness.minio import Minio

with tempfile.TemporaryDirectory() as folder, Minio(Path(folder)) as minio:
    with Daemon("podman", minio.settings() | SETTINGS) as service:
        met = [asyncio.run(command_latency(service)), asyncio.run(creation_latency(service))]
    print("\nGrowth of the daemon's peak memory, MB")
    for direction, growth in round_trip_growth(minio, "podman", GIB).items():
        met.append(meets(f"1 GiB {direction}", growth / 1e6, 150))
raise SystemExit(not all(met))
