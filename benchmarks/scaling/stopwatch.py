"""Runs a scenario at two sizes in turn, and compares the times of each of its steps."""

import statistics
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import TypeVar

from benchmarks.timing import meets

T = TypeVar("T")

FACTOR = 10
_MOST_GROWTH = 15


class Stopwatch:
    """Keeps the milliseconds of each step that is awaited through it, by the step's name."""

    def __init__(self) -> None:
        self.times: dict[str, list[float]] = defaultdict(list)

    async def __call__(self, name: str, step: Awaitable[T]) -> T:
        started = time.perf_counter()
        result = await step
        self.times[name].append((time.perf_counter() - started) * 1000)
        return result


async def compare(
    title: str, usual: int, rounds: int, scenario: Callable[[int, Stopwatch], Awaitable[None]]
) -> bool:
    watches = {usual: Stopwatch(), FACTOR * usual: Stopwatch()}
    for _ in range(rounds):
        for size, watch in watches.items():
            await scenario(size, watch)
    print(f"\n{title + ', p50 ms':<40}{usual:>9}{FACTOR * usual:>9}{'ratio':>9}")
    verdicts = []
    for name in watches[usual].times:
        few, many = (statistics.median(each.times[name]) for each in watches.values())
        verdicts.append(meets(f"{name:<38}{few:9.1f}{many:9.1f}", many / few, _MOST_GROWTH))
    return all(verdicts)
