"""Calls and streams side by side on one channel, to the real agent under bubblewrap."""

import contextlib
import hashlib
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path
from random import Random

import pytest
import trio

from runtime.backends.base import Resources, SandboxSpec
from runtime.backends.bundle import agent_bundle
from runtime.backends.local.backend import LocalBackend
from runtime.backends.local.bubblewrap import BubblewrapEngine
from runtime.backends.local.settings import LocalSettings
from runtime.backends.sandbox import Sandbox
from runtime.protocol import commands, files
from runtime.protocol.flow import WINDOW_BYTES

CONTENT = Random(0).randbytes(3 * WINDOW_BYTES + 1)
SHARED = "/workspace/shared"


@pytest.fixture
async def agent(nursery):
    spec = SandboxSpec("one", "unused", Resources(1, 2**29, 256, 2**30))
    with tempfile.TemporaryDirectory(prefix="exec-test-") as root:
        settings = LocalSettings(runtime="process", runtime_root=Path(root), min_free_bytes="64Mi")
        backend = LocalBackend(settings, "test", BubblewrapEngine())
        try:
            sandbox = Sandbox(backend, spec, {}, nursery)
            await sandbox.start()
            await upload(sandbox.agent, SHARED)
            yield sandbox.agent
        finally:
            with trio.CancelScope(shield=True):
                await backend.remove(spec.sandbox_id)


def new_key():
    return [secrets.token_hex(16), "fingerprint"]


def shell(command, **fields):
    limits = {"timeout": 60, "max_output": 2 * len(CONTENT)}
    return commands.RunCommand(command=command, cwd="/workspace", variables={}, **limits, **fields)


def reading_shared():
    return files.Download(path=SHARED, offset=0, size=len(CONTENT))


async def upload(agent, path):
    names = {"path": path, "transfer_id": secrets.token_hex(8), "commit_once": new_key()}
    async with agent.stream(files.Upload(offset=0, size=len(CONTENT), **names)) as stream:
        await stream.send(CONTENT)
        await stream.finish()


async def check_upload(agent):
    await upload(agent, path := f"/tmp/{secrets.token_hex(8)}")
    found = await agent.call(files.DescribeFile(path=path, max_bytes=len(CONTENT)))
    assert found.sha256 == hashlib.sha256(CONTENT).hexdigest()
    await agent.call(files.DeleteFile(path=path, recursive=False))


async def check_download(agent):
    async with agent.stream(reading_shared()) as stream:
        assert await stream.read(len(CONTENT) + 1) == CONTENT


async def check_command(agent):
    assert (await agent.call(shell("cat", data=CONTENT, once=new_key()))).data == CONTENT


async def check_small_call(agent):
    word = secrets.token_hex(8)
    assert (await agent.call(shell(f"printf {word}"))).data == word.encode()


async def check_large_frame(agent):
    assert (await agent.call(files.ReadBytes(path=SHARED, max_bytes=len(CONTENT)))).data == CONTENT


CHECKS = [check_upload, check_download, check_command, check_small_call, check_large_frame]


class CancelAtStep(trio.abc.Instrument):
    """Cancels `scope` when the task that made this has been resumed so many times."""

    def __init__(self, scope, steps):
        self._task, self._scope, self._steps = trio.lowlevel.current_task(), scope, steps

    def after_task_step(self, task):
        self._steps -= task is self._task
        if self._steps <= 0:
            self._scope.cancel()


@pytest.mark.parametrize("seed", range(2))
async def test_callers_that_are_cancelled_at_random_points_disturb_no_others(agent, seed):
    random, channel = Random(seed), await agent.connect()
    plans = [[(random.choice(CHECKS), random.randint(1, 8)) for _ in range(10)] for _ in range(3)]
    plans.append([(check, 1) for check in CHECKS])
    cancelled, all_ended = set(), trio.Event()

    async def be_cancelled(plan):
        for check, steps in plan:
            with trio.CancelScope() as scope:
                trio.lowlevel.add_instrument(instrument := CancelAtStep(scope, steps))
                await check(agent)
            trio.lowlevel.remove_instrument(instrument)
            if scope.cancelled_caught:
                cancelled.add(check)

    async def go_on(check):
        while not all_ended.is_set():
            await check(agent)
        await check(agent)

    async with trio.open_nursery() as others:
        for check in CHECKS:
            others.start_soon(go_on, check)
        async with trio.open_nursery() as victims:
            for plan in plans:
                victims.start_soon(be_cancelled, plan)
        all_ended.set()
    assert cancelled == set(CHECKS)
    assert not channel.closed.is_set()


async def test_a_keyed_command_outlives_its_cancelled_caller_and_runs_once(agent):
    script = "echo ran >> tally; until [ -e go ]; do sleep .01; done; cat tally"
    request = shell(script, once=new_key())
    async with trio.open_nursery() as nursery:
        nursery.start_soon(agent.call, request)
        await agent.call(shell("until [ -e tally ]; do sleep .01; done"))
        nursery.cancel_scope.cancel()
    await agent.call(shell("touch go"))
    result = await agent.call(request)
    assert (result.data, result.replayed) == (b"ran\n", True)


async def test_stalled_streams_hold_up_no_command_and_no_other_stream(agent):
    async with contextlib.AsyncExitStack() as stack:
        stalled = []
        for _ in range(20):
            stalled.append(await stack.enter_async_context(agent.stream(reading_shared())))
            assert await stalled[-1].read(1) == CONTENT[:1]
        # Nothing more is read from them until all of these have ended.
        for check in CHECKS:
            await check(agent)
        for stream in (stalled[0], stalled[-1]):
            assert await stream.read(len(CONTENT)) == CONTENT[1:]


def test_the_agent_starts_without_heavy_modules(tmp_path):
    (bundle := tmp_path / "agent.pyz").write_bytes(agent_bundle())
    script = f"import sys; sys.path.insert(0, {str(bundle)!r}); import runtime.agent.main"
    command = [sys.executable, "-I", "-S", "-c", f"{script}; print(*sys.modules)"]
    loaded = subprocess.check_output(command, text=True).split()
    assert "runtime.agent.commands.runner" in loaded
    assert "runtime.agent.files.transfers" not in loaded
    assert {"typing", "asyncio", "dataclasses", "hashlib", "tarfile"}.isdisjoint(loaded)
