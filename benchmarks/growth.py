"""Samples what a daemon holds, and says whether any of it keeps growing."""

import os
import statistics
import subprocess
import time
from collections.abc import Callable, Container

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.timing import meets
from tests.harness.daemon import Daemon, memory_of, mounts_below

Sample = dict[str, float]

_SAMPLES = 600
# How much higher the last third's median may be than the second's. The first is for warming up.
_ALLOWED_RISE = {
    "memory MB": 5,
    "descriptors": 10,
    "tasks": 20,
    "threads": 4,
    "mounts": 3,
    "disk MB": 20,
    "database MB": 0.5,
    "WAL MB": 2,
}


def watch(service: Daemon, seconds: float, check: Callable[[], object] = bool) -> list[Sample]:
    """`check` is called with each sample, and may end the watch by raising."""
    samples, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(max(seconds / _SAMPLES, 1))
        check()
        samples.append(_sample(service))
    return samples


def _sample(service: Daemon) -> Sample:
    pid, data = service.process.pid, service.folder / "data"
    scraped = text_string_to_metric_families(service.http.get("/metrics").text)
    [tasks] = (each for each in scraped if each.name == "exec_service_tasks")
    # It complains of files that go while it counts.
    used = subprocess.run(["du", "-sxB1", data], capture_output=True).stdout.split()[0]
    return {
        "memory MB": memory_of(pid, "VmRSS") / 1e6,
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "tasks": tasks.samples[0].value,
        "threads": len(os.listdir(f"/proc/{pid}/task")),
        "mounts": len(mounts_below(service.folder)),
        "disk MB": int(used) / 1e6,
        "database MB": (data / "exec_service.db").stat().st_size / 1e6,
        "WAL MB": (data / "exec_service.db-wal").stat().st_size / 1e6,
    }


def is_flat(samples: list[Sample], left_out: Container[str] = ()) -> bool:
    third, met = len(samples) // 3, []
    for name, allowed in _ALLOWED_RISE.items():
        if name not in left_out:
            values = [each[name] for each in samples]
            middle, last = map(statistics.median, (values[third:-third], values[-third:]))
            title = f"{name}: {middle:.4g}, then {last:.4g}, at most {max(values):.4g}; the rise"
            met.append(meets(title, last - middle, allowed))
    return all(met)
