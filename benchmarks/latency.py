"""What one short command costs through the whole service, beside its floor and `podman exec`."""

import subprocess

from benchmarks.timing import Contender, interleave, meets_ratio, print_times
from gateway_client import ComputeClient
from runtime.local.podman_service import podman_command
from tests.harness.daemon import Daemon

_COMMAND = "echo hi"
_ROUNDS = 200


def _program(*prefix: str) -> Contender:
    async def run() -> None:
        command = [*prefix, "bash", "-c", _COMMAND]
        assert subprocess.run(command, capture_output=True).stdout == b"hi\n"  # noqa: ASYNC221

    return run


async def command_latency(service: Daemon) -> bool:
    async with ComputeClient(service.url, service.secret) as client, client.job() as job:

        async def ours() -> None:
            assert (await client.execute_command(job, _COMMAND)).stdout == "hi\n"

        contenders = {
            "subprocess": _program(),
            "ComputeClient": ours,
            "podman exec": _program(*podman_command(), "exec", str(job.created.resource_ref)),
        }
        times = await interleave(contenders, _ROUNDS)
    print_times(f"`{_COMMAND}`, {_ROUNDS} rounds", times)
    near_floor = meets_ratio(times, "ComputeClient", "subprocess", 3.5)
    return meets_ratio(times, "ComputeClient", "podman exec", 0.1) and near_floor
