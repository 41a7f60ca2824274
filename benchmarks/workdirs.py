"""Starting on a full workdir and on an empty one, up to the answer of the first command."""

from functools import partial

from benchmarks.creation import come_to_rest
from benchmarks.timing import Contender, interleave, meets_ratio, print_times
from gateway_client import ComputeClient, Environment, Workdir
from tests.harness.daemon import Daemon

_ROUNDS = 20
_FILL = """python3 -c '
import os
for number in range(10_000):
    os.makedirs(f"d{number % 100}", exist_ok=True)
    with open(f"d{number % 100}/{number}", "wb") as file:
        file.write(os.urandom(107_375))
os.sync()'"""


async def workdir_start(service: Daemon) -> bool:
    made: list[Environment] = []
    async with ComputeClient(service.url, service.secret, service.admin_token) as client:

        def contender(workdir: Workdir, command: str = "echo hi > hi") -> Contender:
            async def run() -> None:
                env = await client.create_environment(
                    user_id="bench", thread_id="t", workdir_id=workdir.workdir_id
                )
                made.append(env)
                assert (await client.execute_command(env, command)).exit_code == 0

            return run

        rest = partial(come_to_rest, client, made)
        empty, full = [await client.create_workdir(user_id="bench") for _ in range(2)]
        await contender(full, _FILL)()
        assert (await client.get_workdir(full)).used_bytes > 2**30
        contenders = {"10,000 files and 1 GiB": contender(full), "empty": contender(empty)}
        times = await interleave(contenders, _ROUNDS, rest)
        await rest()
        await client.delete_workdir(full)
    print_times(f"Create on a workdir and first command, {_ROUNDS} rounds", times)
    return meets_ratio(times, *contenders, 1.2)
