"""What an agent that keeps to the rules of frames can still try against the daemon."""

import json

import pytest
import trio
from trio.testing import memory_stream_pair, wait_all_tasks_blocked

from gateway_client.contract.errors import InternalError
from runtime.backends.base import Resources, SandboxSpec
from runtime.backends.connection import DiedDuringCall
from runtime.backends.sandbox import Sandbox
from runtime.protocol import files, frames
from runtime.protocol.commands import ACTIVITY
from supervisor.environments.tools import activity
from tests.runtime.test_channel import Agent
from tests.simulation.fakes import FakeBackend

READ = files.ReadOutput(source="/workspace/a", offset=0, size=1000)
CAPABILITIES = b'["watch_activity", "read_bytes"]'


async def start(nursery, misbehave, version=1):
    """A sandbox whose agent attaches properly, and passes all other requests to `misbehave`."""

    async def serve(agent):
        while True:
            frame = await agent.next_frame()
            match json.loads(frame.json or "{}").get("op"):
                case "hello" if version:
                    answer = frames.RESULT, b'{"version": 1, "capabilities": %s}' % CAPABILITIES
                case "hello":
                    answer = frames.ERROR, b'{"code": "InternalError", "error": ""}'
                case "configure":
                    answer = frames.RESULT, b'{"commands_started": 0}'
                case None:
                    continue
                case _:
                    await misbehave(agent, frame.request_id)
                    continue
            await agent.send(answer[0], frame.request_id, answer[1])

    async def attach(_):
        ours, theirs = memory_stream_pair()
        nursery.start_soon(serve, Agent(theirs))
        return ours

    backend = FakeBackend(nursery)
    backend.attach, backend.start_seconds = attach, 0
    sandbox = Sandbox(backend, SandboxSpec("one", "image", Resources(1, 1, 1, 1)), {}, nursery)
    await sandbox.start()
    return sandbox


async def test_dripping_bytes_does_not_put_off_the_timeout_of_a_read(nursery, autojump_clock):
    async def drip(agent, request_id):
        try:
            while True:
                await agent.send(frames.DATA, request_id, b"", b"x")
                await trio.sleep(50)
        except trio.BrokenResourceError:
            await trio.sleep_forever()

    sandbox = await start(nursery, drip)
    with pytest.raises(DiedDuringCall), trio.fail_after(100):
        async with sandbox.agent.stream(READ) as stream:
            await stream.read(READ.size)


async def test_posing_as_version_0_gives_a_reader_no_more_than_it_asked_for(nursery):
    parts = [b"", bytes(5000), bytes(5000)]

    async def send_too_much(agent, request_id):
        await agent.send(frames.RESULT, request_id, b"{}", parts.pop())

    sandbox = await start(nursery, send_too_much, version=0)
    async with sandbox.agent.stream(READ) as stream:
        assert len(await stream.read(100)) == 100


async def test_a_flood_of_activity_records_costs_the_daemon_one_record(nursery, monkeypatch):
    async def flood(agent, request_id):
        records = b"".join(ACTIVITY.pack(count, 1) for count in range(1, 1001))
        await agent.send(frames.DATA, request_id, b"", records)

    sandbox, counts = await start(nursery, flood), []
    monkeypatch.setattr(sandbox, "note_commands_started", counts.append)
    nursery.start_soon(activity.watch, sandbox, lambda: None, lambda: None)
    await wait_all_tasks_blocked()
    assert (counts, sandbox.background_count) == ([1000], 1)


async def test_a_call_holds_no_more_data_than_an_honest_answer_could_have(nursery, autojump_clock):
    async def send_without_answering(agent, request_id):
        await agent.send(frames.DATA, request_id, b"", bytes(2000))

    sandbox = await start(nursery, send_without_answering)
    with pytest.raises(InternalError, match="too long"):
        await sandbox.agent.call(files.ReadBytes(path="/workspace/a", max_bytes=1000))
