"""From asking for an environment to the answer of its first command, warm and cold."""

import anyio

from benchmarks.timing import Contender, interleave, meets_ratio, print_times
from gateway_client import ComputeClient, Environment, routes
from tests.harness.daemon import Daemon

_ROUNDS = 30
# The same size of sandbox under two names, of which only `small` has a pool.
SETTINGS = {"resource_classes": {"small": {}, "unpooled": {}}}


async def creation_latency(service: Daemon) -> bool:
    made: list[Environment] = []
    async with ComputeClient(service.url, service.secret, service.admin_token) as client:

        def contender(resource_class: str) -> Contender:
            async def run() -> None:
                env = await client.create_environment(
                    user_id="bench", thread_id="t", resource_class=resource_class
                )
                assert (await client.execute_command(env, "echo hi")).stdout == "hi\n"
                assert env.created.from_warm_pool == (resource_class == "small")
                made.append(env)

            return run

        async def come_to_rest() -> None:
            while made:
                await client.destroy_environment(made.pop())
            while True:
                await anyio.sleep(0.1)
                [pool] = (await client.admin(routes.WARM_POOLS)).pools
                [backend] = (await client.admin(routes.BACKENDS)).backends
                if pool.current_idle and not backend.removals_pending:
                    return await anyio.sleep(0.1)

        contenders = {"warm": contender("small"), "cold": contender("unpooled")}
        times = await interleave(contenders, _ROUNDS, before_each=come_to_rest)
        await come_to_rest()
    print_times(f"Create and first command, {_ROUNDS} rounds", times)
    return meets_ratio(times, "warm", "cold", 0.1)
