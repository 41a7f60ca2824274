"""Finds out, from inside a trial sandbox, which limits a backend really enforces on this host."""

import secrets
from importlib.resources import files

import trio

from gateway_client.contract.errors import BackendUnavailable, ExecServiceError
from gateway_client.contract.paths import WORKSPACE
from runtime import operations
from runtime.backend import Backend, Limit, Resources, SandboxSpec
from runtime.sandbox import Sandbox

_TRIAL = Resources(cpus=1.5, memory_bytes=200 * 2**20, processes=16, disk_bytes=8 * 2**20)


async def enforced_limits(backend: Backend, image: str) -> frozenset[Limit]:
    spec = SandboxSpec(f"probe_{secrets.token_hex(8)}", image, _TRIAL)
    try:
        async with trio.open_nursery() as nursery:
            outcome = await _try_limits(Sandbox(backend, spec, {}, nursery))
            nursery.cancel_scope.cancel()
    finally:
        with trio.CancelScope(shield=True):
            await backend.remove(spec.sandbox_id)
    if isinstance(outcome, ExecServiceError):
        raise outcome
    return outcome


async def _try_limits(sandbox: Sandbox) -> frozenset[Limit] | ExecServiceError:
    given = f"{_TRIAL.cpus} {_TRIAL.memory_bytes} {_TRIAL.processes} {_TRIAL.disk_bytes}"
    job = {
        "command": f"python3 -I -S - {given}",
        "cwd": WORKSPACE,
        "variables": {},
        "timeout": 30,
        "max_output": 4096,
    }
    script = files("runtime").joinpath("probe_script.py").read_bytes()
    try:
        await sandbox.start()
        result, output = await sandbox.ask(operations.RUN, job, script)
    except ExecServiceError as error:
        return error
    text = output.decode(errors="replace")
    if result.exit_code:
        return BackendUnavailable(f"the trial of the limits failed: {text}")
    return frozenset(limit for limit in Limit if limit in text.split())
