"""A download through the egress proxy, beside the same one from the host with no proxy."""

import subprocess
import sys

from benchmarks.timing import interleave, meets_ratio, print_times
from gateway_client import ComputeClient
from tests.harness.daemon import Daemon
from tests.harness.origins import INDEX_ADDRESS
from tests.harness.waiting import free_port

OPEN_RANGES = {"local.egress_open_ranges": [INDEX_ADDRESS]}
_MEBIBYTES = 200
_ROUNDS = 15


async def proxy_speed(service: Daemon) -> bool:
    port, size = free_port(), str(_MEBIBYTES * 2**20)
    url = f"http://{INDEX_ADDRESS}:{port}/zeros/{_MEBIBYTES}"
    curl = f"curl -sf -o /dev/null -w '%{{size_download}}' {url}"
    serve = [sys.executable, "-m", "tests.harness.origins", INDEX_ADDRESS, str(port)]
    origin = subprocess.Popen(serve, stdout=subprocess.PIPE)
    try:
        assert origin.stdout and origin.stdout.readline()
        async with ComputeClient(service.url, service.secret) as client, client.job() as job:

            async def direct() -> None:
                assert subprocess.getoutput(f"{curl} --noproxy '*'") == size

            async def plain() -> None:
                assert (await client.execute_command(job, curl)).stdout == size

            async def tunnel() -> None:
                assert (await client.execute_command(job, f"{curl} --proxytunnel")).stdout == size

            contenders = {"direct": direct, "plain HTTP": plain, "CONNECT": tunnel}
            times = await interleave(contenders, _ROUNDS)
    finally:
        origin.kill()
        origin.communicate()
    print_times(f"{_MEBIBYTES} MiB from loopback, {_ROUNDS} rounds", times)
    met = [meets_ratio(times, name, "direct", 2) for name in ("plain HTTP", "CONNECT")]
    return all(met)
