"""Fifty creates at once, as an evaluation asks for them."""

import asyncio
from collections.abc import AsyncIterator

import anyio

from benchmarks.calls import echo
from benchmarks.peers import Peer
from benchmarks.timing import Contender, interleave, meets_ratio, print_times, timed
from gateway_client import ComputeClient, Environment, routes
from tests.harness.daemon import Daemon

SIZE = 50
_ROUNDS = 3
# The limits leave room for a whole burst in the pool. The pool itself has its default size.
SETTINGS = {
    "local.max_global_envs": 2 * SIZE + 10,
    "local.max_envs_per_user": SIZE,
    "warm_pools.max_warm_envs_global": SIZE,
    "warm_pools.warm_pool_reserved_capacity_ratio": 0.5,
}


async def bursts(service: Daemon, peer: Peer) -> AsyncIterator[bool]:
    made: list[Environment] = []
    during: list[float] = []
    async with ComputeClient(service.url, service.secret, service.admin_token) as client:
        bystander = await client.create_environment(user_id="ada", thread_id="t")

        def burst(resource_class: str) -> Contender:
            async def one() -> None:
                owner = {"user_id": "bench", "thread_id": "t", "resource_class": resource_class}
                made.append(env := await client.create_environment(**owner))
                await echo(client, env)()

            async def run() -> None:
                creates = asyncio.gather(*(one() for _ in range(SIZE)))
                while not creates.done() and resource_class == "unpooled":
                    during.append(await timed(echo(client, bystander)))
                    await asyncio.wait([creates], timeout=0.2)
                await creates

            return run

        async def rest() -> None:
            await peer("rest")()
            while made:
                await client.destroy_environment(made.pop(), persist_outputs=False)
            quiet = 0
            while quiet < 3:
                await anyio.sleep(0.2)
                [backend] = (await client.admin(routes.BACKENDS)).backends
                [pool] = (await client.admin(routes.WARM_POOLS)).pools
                quiet = 0 if backend.removals_pending or pool.current_warming else quiet + 1

        contenders = {
            "ours, cold": burst("unpooled"),
            "ours, after an earlier burst": burst("small"),
            "llm-sandbox": peer("llm-sandbox burst"),
        }
        times = await interleave(contenders, _ROUNDS, rest, warm_up_rounds=1)
        await rest()
        at_rest = await interleave(
            {"at rest": echo(client, bystander)}, 50, lambda: anyio.sleep(0.02)
        )
    print_times(f"{SIZE} creates at once, to the last first command", times)
    for ours in list(contenders)[:2]:
        yield meets_ratio(times, ours, "llm-sandbox", 0.5)
    print_times("Another user's command", {"during a cold burst": during, **at_rest})
