"""From asking for an environment to the answer of its first command; and ending one."""

import subprocess
import time
from collections.abc import AsyncIterator

import anyio

from benchmarks.calls import echo
from benchmarks.peers import IMAGE, Peer
from benchmarks.timing import Contender, interleave, meets_ratio, print_times
from gateway_client import ComputeClient, Environment, routes
from runtime.backends.local.podman_service import podman_command
from tests.harness.daemon import Daemon

_ROUNDS = 40
# The same size of sandbox under two names, of which only `small` has a pool.
SETTINGS = {"resource_classes": {"small": {}, "unpooled": {}}}


async def come_to_rest(client: ComputeClient, made: list[Environment]) -> None:
    """Until the pool is full and nothing is being removed."""
    while made:
        await client.destroy_environment(made.pop(), persist_outputs=False)
    while True:
        await anyio.sleep(0.1)
        pools = (await client.admin(routes.WARM_POOLS)).pools
        [backend] = (await client.admin(routes.BACKENDS)).backends
        if all(pool.current_idle for pool in pools) and not backend.removals_pending:
            return await anyio.sleep(0.1)


async def creation(service: Daemon, peer: Peer | None) -> AsyncIterator[bool]:
    made: list[Environment] = []
    async with ComputeClient(service.url, service.secret, service.admin_token) as client:

        def ours(resource_class: str, image: str | None = None) -> Contender:
            async def run() -> None:
                env = await client.create_environment(
                    user_id="bench", thread_id="t", resource_class=resource_class, image_ref=image
                )
                await echo(client, env)()
                assert env.created.from_warm_pool == (resource_class == "small")
                made.append(env)

            return run

        async def rest() -> None:
            if peer:
                await peer("rest")()
            await come_to_rest(client, made)

        contenders = {"ours warm": ours("small"), "ours cold": ours("unpooled")}
        if peer:
            await client.add_image("root", reference=IMAGE, root=True, warm=1)
            contenders["ours warm, root"] = ours("small", "root")
            contenders["ours cold, root"] = ours("unpooled", "root")
            contenders["llm-sandbox cold"] = peer("llm-sandbox cold")
            contenders["llm-sandbox pooled, reusing a container"] = peer("llm-sandbox pooled")
        times = await interleave(contenders, _ROUNDS, rest, warm_up_rounds=1)
        await rest()
        if peer:
            await client.remove_image("root")
    print_times("Create and first command", times, charted=True)
    yield meets_ratio(times, "ours warm", "ours cold", 0.1)
    if peer:
        yield meets_ratio(times, "ours warm", "llm-sandbox cold", 0.05)
        yield meets_ratio(times, "ours cold", "llm-sandbox cold", 0.7)
        yield meets_ratio(times, "ours warm, root", "ours warm", 1.5)
        yield meets_ratio(times, "ours cold, root", "llm-sandbox cold", 1)


async def destruction(service: Daemon) -> AsyncIterator[bool]:
    def podman(*arguments: str) -> str:
        return subprocess.check_output([*podman_command(), *arguments], text=True).strip()

    async with ComputeClient(service.url, service.secret, service.admin_token) as client:

        async def ours() -> float:
            env = await client.create_environment(user_id="bench", thread_id="t")
            await client.execute_command(env, "echo result > f")
            await come_to_rest(client, [])
            started = time.perf_counter()
            assert len((await client.destroy_environment(env)).artifacts) == 1
            return (time.perf_counter() - started) * 1000

        async def remove() -> float:
            limits = ("--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096", "--network=none")
            container = podman("run", "--detach", "--stop-signal=9", *limits, IMAGE, "sleep", "60")
            await come_to_rest(client, [])
            started = time.perf_counter()
            podman("rm", "--force", container)
            return (time.perf_counter() - started) * 1000

        times = await interleave({"ours": ours, "podman rm": remove}, _ROUNDS, warm_up_rounds=1)
    print_times("Destroy with one small artifact", times, charted=True)
    yield meets_ratio(times, "ours", "podman rm", 0.5)
