"""Streamed commands, sessions and Python, beside a plain command."""

import contextlib

from benchmarks.timing import interleave, meets_ratio, print_times
from gateway_client import ComputeClient
from tests.harness.daemon import Daemon

_COMMAND = "echo hi"
_ROUNDS = 200


async def other_ways_to_run(service: Daemon) -> bool:
    async with ComputeClient(service.url, service.secret) as client, client.job() as job:

        async def plain() -> None:
            assert (await client.execute_command(job, _COMMAND)).stdout == "hi\n"

        async def first_byte() -> None:
            """The command is still running then. It is ended outside the measurement."""
            parts = client.stream_command(job, f"{_COMMAND}; read", keep_stdin_open=True)
            async with contextlib.aclosing(parts):
                first = await anext(parts)
            assert (first.stdout, first.running) == ("hi\n", True)
            unfinished.append(first.command_id)

        async def session() -> None:
            assert (await client.execute_in_session(job, ":")).exit_code == 0

        async def python() -> None:
            assert (await client.run_python(job, "pass")).exit_code == 0

        async def settle() -> None:
            for command_id in unfinished:
                await client.send_command_input(job, command_id, close=True)
                await client.wait_command(job, command_id)
            unfinished.clear()

        unfinished: list[str] = []
        targets = {"first streamed byte": 2, "execute_in_session": 1.5, "run_python": 1.5}
        contenders = dict(zip(targets, (first_byte, session, python), strict=True))
        times = await interleave({"execute_command": plain, **contenders}, _ROUNDS, settle)
    print_times(f"Other ways to run code, {_ROUNDS} rounds", times)
    met = [meets_ratio(times, name, "execute_command", most) for name, most in targets.items()]
    return all(met)
