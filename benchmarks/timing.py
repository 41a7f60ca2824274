"""Times several ways of doing one thing in turn, so that the machine's noise hits them alike."""

import random
import statistics
import time
from collections.abc import Awaitable, Callable, Mapping

Contender = Callable[[], Awaitable[object]]

_WARM_UP_ROUNDS = 3


async def interleave(
    contenders: Mapping[str, Contender], rounds: int, before_each: Contender | None = None
) -> dict[str, list[float]]:
    """Each contender's times, in milliseconds."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order, shuffler = list(contenders), random.Random(0)
    for _ in range(_WARM_UP_ROUNDS + rounds):
        shuffler.shuffle(order)
        for name in order:
            if before_each:
                await before_each()
            started = time.perf_counter()
            await contenders[name]()
            times[name].append((time.perf_counter() - started) * 1000)
    return {name: each[_WARM_UP_ROUNDS:] for name, each in times.items()}


def print_times(title: str, times: Mapping[str, list[float]]) -> None:
    print(f"\n{title:<44}{'p50 ms':>9}{'p99 ms':>9}")
    for name, each in times.items():
        p99 = statistics.quantiles(each, n=100, method="inclusive")[-1]
        print(f"  {name:<42}{statistics.median(each):9.2f}{p99:9.2f}")


def meets_ratio(times: Mapping[str, list[float]], ours: str, other: str, target: float) -> bool:
    ratio = statistics.median(times[ours]) / statistics.median(times[other])
    return meets(f"{ours} / {other}", ratio, target)


def meets(name: str, value: float, target: float) -> bool:
    verdict = "met" if value <= target else "MISSED"
    print(f"  {name:<42}{value:9.3f}   at most {target:g}: {verdict}")
    return value <= target
