"""Times several ways of doing one thing in turn, so that the machine's noise hits them alike."""

import os
import random
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable, Mapping
from operator import truediv

Contender = Callable[[], Awaitable[float | None]]
"""One that runs in another process returns its own time, in milliseconds."""
Times = Mapping[str, list[float]]

CHARTED: dict[str, Times] = {}


async def interleave(
    contenders: Mapping[str, Contender],
    rounds: int,
    before_each: Callable[[], Awaitable[object]] | None = None,
    *,
    in_a_row: int = 1,
    warm_up_rounds: int = 3,
) -> dict[str, list[float]]:
    """Each contender's times, in milliseconds. Its turn in a round is `in_a_row` calls."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order, shuffler = list(contenders), random.Random(0)
    for _ in range(warm_up_rounds + rounds):
        shuffler.shuffle(order)
        for name in order:
            if before_each:
                await before_each()
            for _call in range(in_a_row):
                times[name].append(await timed(contenders[name]))
    return {name: each[warm_up_rounds * in_a_row :] for name, each in times.items()}


async def timed(contender: Contender) -> float:
    started = time.perf_counter()
    return await contender() or (time.perf_counter() - started) * 1000


def p99(values: list[float]) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[-1]


def print_times(title: str, times: Times, *, charted: bool = False) -> None:
    print(f"\n{title:<58}{'p50 ms':>9}{'p99 ms':>9}")
    for name, each in times.items():
        print(f"  {name:<56}{statistics.median(each):9.2f}{p99(each):9.2f}", flush=True)
    if charted:
        CHARTED[title] = times


def meets_ratio(times: Times, ours: str, other: str, target: float) -> bool:
    ratio = statistics.median(times[ours]) / statistics.median(times[other])
    low, _, high = statistics.quantiles(map(truediv, times[ours], times[other]), method="inclusive")
    return meets(f"{ours} / {other}", ratio, target, f"   (middle half {low:.3g} to {high:.3g})")


def meets(name: str, value: float, target: float, spread: str = "") -> bool:
    verdict = "met" if value <= target else "MISSED"
    print(f"  {name:<56}{value:9.3f}   at most {target:.3g}: {verdict}{spread}", flush=True)
    return value <= target


def flush_times() -> list[float]:
    """Of 4 KiB appended to a file beside the daemon's database. Every call pays for one."""
    times = []
    with tempfile.TemporaryFile(buffering=0) as file:
        for _ in range(200):
            file.write(bytes(4096))
            started = time.perf_counter()
            os.fdatasync(file.fileno())
            times.append((time.perf_counter() - started) * 1000)
    return times
