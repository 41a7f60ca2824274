"""One short command, and one small file, through the whole service and through the peers."""

import http.client
import json
import subprocess
from collections.abc import AsyncIterator
from functools import partial

import anyio

from benchmarks.peers import Peer
from benchmarks.timing import Contender, interleave, meets_ratio, print_times
from gateway_client import ComputeClient, EnvironmentRef
from runtime.backends.local.podman_service import podman_command
from tests.harness.daemon import Daemon

_ROUNDS = 200
_IN_A_ROW = 20
_TEXT = "0123456789abcde\n" * 256
_PAUSE = partial(anyio.sleep, 0.02)


def echo(client: ComputeClient, environment: EnvironmentRef) -> Contender:
    async def run() -> None:
        assert (await client.execute_command(environment, "echo hi")).stdout == "hi\n"

    return run


def _program(*prefix: str) -> Contender:
    async def run() -> None:
        command = [*prefix, "bash", "-c", "echo hi"]
        assert subprocess.run(command, capture_output=True).stdout == b"hi\n"

    return run


def _plain_client(service: Daemon, environment: EnvironmentRef) -> Contender:
    connection = http.client.HTTPConnection(service.url.removeprefix("http://"))

    async def run() -> None:
        fields = {"environment_id": environment.environment_id, "command": "echo hi"}
        body = json.dumps(service.signed("execute_command", **fields)).encode()
        connection.request("POST", "/tools/execute_command", body)
        assert json.load(connection.getresponse())["stdout"] == "hi\n"

    return run


async def commands(service: Daemon, peer: Peer) -> AsyncIterator[bool]:
    async with ComputeClient(service.url, service.secret) as client:
        env = await client.create_environment(user_id="ada", thread_id="t1")
        quick = {
            "bare subprocess": _program(),
            "ours": echo(client, env),
            "ours, plain HTTP client": _plain_client(service, env),
            "SWE-ReX": peer("SWE-ReX"),
        }
        times = await interleave(quick, _ROUNDS, _PAUSE)
        print_times("echo hi, with a pause between calls", times, charted=True)
        yield meets_ratio(times, "ours", "SWE-ReX", 1)
        yield meets_ratio(times, "ours, plain HTTP client", "bare subprocess", 2.2)

        times = await interleave(quick, _ROUNDS // _IN_A_ROW, _PAUSE, in_a_row=_IN_A_ROW)
        print_times("echo hi, back to back", times, charted=True)
        yield meets_ratio(times, "ours", "SWE-ReX", 0.8)
        yield meets_ratio(times, "ours, plain HTTP client", "bare subprocess", 2.2)

        slow = {
            "ours": quick["ours"],
            "llm-sandbox": peer("llm-sandbox"),
            "podman exec": _program(*podman_command(), "exec", str(env.created.resource_ref)),
        }
        times = await interleave(slow, _ROUNDS // 5, _PAUSE)
        print_times("echo hi, beside an exec for each command", times, charted=True)
        yield meets_ratio(times, "ours", "podman exec", 0.1)
        await client.destroy_environment(env)


async def small_files(service: Daemon, peer: Peer) -> AsyncIterator[bool]:
    async with ComputeClient(service.url, service.secret) as client, client.job() as job:

        async def write() -> None:
            await client.write_file(job, "/tmp/f", _TEXT)

        async def read() -> None:
            assert (await client.read_file(job, "/tmp/f")).content == _TEXT

        await write()
        contenders = {"ours write": write, "ours read": read}
        contenders |= {name: peer(name) for name in ("SWE-ReX write", "SWE-ReX read")}
        times = await interleave(contenders, _ROUNDS, _PAUSE)
    print_times("A file of 4 KiB", times, charted=True)
    for verb in ("write", "read"):
        yield meets_ratio(times, f"ours {verb}", f"SWE-ReX {verb}", 1)
