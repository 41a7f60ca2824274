"""Every tool, a Gateway's turn and each admin list, at a usual size and at ten times that.

Time in step with the size gives a ratio of 10, and a fixed cost lowers it. Quadratic work gives up
to 100. The daemons run under a cap on their memory.
"""

import contextlib
import resource
from collections.abc import AsyncIterator, Iterator
from functools import partial

from benchmarks.scaling import lists, tools, turns
from benchmarks.scaling.stopwatch import FACTOR, compare
from gateway_client import ComputeClient
from tests.harness.daemon import Daemon, memory_of

_SETTINGS = {
    "snapshots.freeze_seconds": 0,
    # An automatic sync would do a part of the work that is timed.
    "object_storage.sync_interval_seconds": 3600,
}
# It covers all private writable memory, and so 8 MiB for the stack of each thread.
_MEMORY_CAP = 2**30


def scaling_daemon() -> Daemon:
    return Daemon("podman", _SETTINGS)


async def tools_and_turns(service: Daemon) -> AsyncIterator[bool]:
    with _capped(service):
        async with ComputeClient(service.url, service.secret, service.admin_token) as client:
            for title, usual, rounds, scenario in tools.SCENARIOS:
                yield await compare(title, usual, rounds, partial(scenario, client))
            skills = partial(tools.skills, client, service.folder / "skills")
            yield await compare("Files in a skill", 100, 3, skills)
        async with turns.gateway_for(service) as gateway:
            yield await compare(
                "Files in a Gateway's thread", 200, 1, partial(turns.turns, gateway)
            )


async def admin_lists(small: Daemon, large: Daemon) -> bool:
    services = {lists.USUAL_ROWS: small, FACTOR * lists.USUAL_ROWS: large}
    ids = {count: lists.add_rows(service, count) for count, service in services.items()}
    with _capped(small), _capped(large):
        scenario = partial(lists.read_all, services, ids)
        return await compare("Rows of each kind", lists.USUAL_ROWS, 9, scenario)


@contextlib.contextmanager
def _capped(service: Daemon) -> Iterator[None]:
    assert service.process
    resource.prlimit(pid := service.process.pid, resource.RLIMIT_DATA, (_MEMORY_CAP, _MEMORY_CAP))
    yield
    service.assert_no_traceback()
    peak, cap = memory_of(pid) / 2**20, _MEMORY_CAP / 2**20
    print(f"  The daemon's peak memory: {peak:.0f} MiB, under a cap of {cap:.0f}", flush=True)
