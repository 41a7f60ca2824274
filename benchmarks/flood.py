"""Mixed work for ten minutes, or for the seconds given, while one tenant floods output and CPU.

It fails if another tenant gets an error, or if anything that the daemon holds keeps growing.
"""

import asyncio
import contextlib
import itertools
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import anyio

from benchmarks import growth
from benchmarks.timing import meets, print_times
from gateway_client import ComputeClient, ExecServiceError, errors, routes
from tests.harness.daemon import Daemon
from tests.harness.installs import Account
from tests.harness.minio import Minio

_TENANTS = ("ada", "bob", "cyd")
_FLOODING_CALLERS = 12
# Low enough for the flood to pass it.
_SETTINGS = {"throttle.user_calls_in_flight": 8}
# Rows are kept for days, so the database grows throughout.
_GROWING = ("database MB", "disk MB")


class Flood:
    def __init__(self, service: Daemon, minio: Minio, client: ComputeClient) -> None:
        self.service, self.client = service, client
        self.given = [minio.put(f"/workspace/in{n}", os.urandom(4**n)) for n in (5, 8, 10)]
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []
        self.command_times: list[float] = []

    async def work(self, user: str) -> None:
        dice, workdir = random.Random(user), await self.client.create_workdir(user_id=user)
        for number in itertools.count():
            live = {"workdir_id": workdir.workdir_id, "runtime_scope_id": "s"}
            options = live if number % 3 == 2 else {"input_objects": self.given}
            try:
                await self._job(user, options, dice)
                await self.client.list_workdir_files(workdir)
                self.counts["jobs"] += 1
            except (ExecServiceError, AssertionError) as error:
                self.faults.append(f"{user}: {error!r}")
                await anyio.sleep(1)

    async def _job(self, user: str, options: dict[str, object], dice: random.Random) -> None:
        client = self.client
        env = await client.create_environment(user_id=user, thread_id="t", **options)
        for _ in range(dice.randint(5, 30)):
            text, started = f"{dice.random()}\n", time.perf_counter()
            assert (await client.execute_command(env, f"printf '{text}' | tee f")).stdout == text
            self.command_times.append((time.perf_counter() - started) * 1000)
            assert (await client.read_file(env, "/workspace/f")).content == text
            await client.write_file(env, "/workspace/g", text * 200)
            await anyio.sleep(dice.random() / 10)
        assert (await client.grep_files(env, text.strip(), glob="f")).matches
        assert (await client.execute_in_session(env, "cat f")).stdout == text
        assert [part async for part in client.stream_command(env, "seq 9999")][-1].exit_code == 0
        ended = await client.destroy_environment(env)
        assert len(ended.artifacts) == (0 if "workdir_id" in options else 2)
        page = await client.admin(routes.PENDING_USAGE, environment_id=env.environment_id)
        await client.mark_usage_settled(usage_ids=[each.id for each in page.records])

    async def flood(self) -> None:
        env = await self.client.create_environment(user_id="flood", thread_id="t")
        for command in ("yes", "yes >&2", "while :; do :; done"):
            await self.client.start_command(env, command)

        async def call() -> None:
            while True:
                try:
                    await self.client.execute_command(env, "head -c 20M /dev/zero | tr '\\0' x")
                    self.counts["floods"] += 1
                except errors.TooManyCalls:
                    self.counts["floods refused with 429"] += 1
                    await anyio.sleep(0.05)

        async with anyio.create_task_group() as tasks:
            for _ in range(_FLOODING_CALLERS):
                tasks.start_soon(call)

    def report(self) -> bool:
        print(dict(self.counts), *self.faults[:20], sep="\n")
        print_times("Meanwhile", {"another tenant's command": self.command_times})
        is_whole = all(map(self.counts.get, ("jobs", "floods", "floods refused with 429")))
        return meets("errors of the other tenants", len(self.faults), 0) and is_whole


async def main(seconds: float) -> bool:
    with contextlib.ExitStack() as stack:
        minio = stack.enter_context(Minio(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        service = stack.enter_context(Daemon("podman", minio.settings() | _SETTINGS, Account()))
        secrets = (service.secret, service.admin_token)
        # With no retries, no error goes unseen.
        async with ComputeClient(service.url, *secrets, retry_seconds=0) as client:
            tenants = Flood(service, minio, client)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(tenants.flood)
                for user in _TENANTS:
                    tasks.start_soon(tenants.work, user)
                samples = await anyio.to_thread.run_sync(growth.watch, service, seconds)
                tasks.cancel_scope.cancel()
        service.assert_no_traceback()
    return all([tenants.report(), growth.is_flat(samples, _GROWING)])


sys.exit(not asyncio.run(main(float(sys.argv[1]) if sys.argv[1:] else 600)))
