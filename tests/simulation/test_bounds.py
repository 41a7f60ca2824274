"""What a request may ask for, and what it gets when it asks for nothing."""

import hashlib

import pytest
import trio

from gateway_client import errors
from gateway_client.contract.auth import ObjectScope
from gateway_client.contract.environments import CreateEnvironmentRequest
from tests.simulation.fakes import FakeSandbox
from tests.simulation.world import auth_of

MIB = 2**20


async def test_every_environment_ends_by_the_default_or_the_ceiling(world, autojump_clock):
    await world.start(limits={"default_runtime_seconds": 20, "max_runtime_seconds": 40})
    made = [await world.create(max_runtime_seconds=asked) for asked in (None, 30, 10**6)]
    await trio.sleep(50)
    assert [world.usage_of(env)[0]["runtime_seconds"] for env in made] == [20, 30, 40]


async def test_a_command_gets_default_bounds_and_none_past_the_operators(
    world, autojump_clock, monkeypatch
):
    do, bounds = FakeSandbox._do, []

    async def noting(sandbox, data, op, **arguments):
        if op == "run":
            bounds.append((arguments["timeout"], arguments["max_output"]))
        return await do(sandbox, data, op, **arguments)

    monkeypatch.setattr(FakeSandbox, "_do", noting)
    await world.start()
    env = await world.create()
    await world.call(env, "execute_command", command="0")
    for field, value in [("max_output_bytes", MIB + 1), ("timeout_seconds", 86_401)]:
        with pytest.raises(errors.InvalidRequest, match=field):
            await world.call(env, "execute_command", command="0", **{field: value})
    assert bounds == [(120, MIB)]


@pytest.mark.parametrize(
    ("sizes", "named"), [([MIB + 1], r"input_objects\.0\.size_bytes"), ([MIB] * 3, "input_objects")]
)
async def test_inputs_that_are_too_large_start_no_sandbox(world, autojump_clock, sizes, named):
    await world.start(
        object_storage={"backend": "directory", "max_input_object_bytes": MIB},
        resource_classes={"small": {"disk": 2 * MIB}},
        warm_pools={"enabled": False},
    )
    item = {"object_key": "k", "sha256": hashlib.sha256().hexdigest()}
    inputs = [
        item | {"size_bytes": size, "mount_path": f"/workspace/{number}"}
        for number, size in enumerate(sizes)
    ]
    auth = auth_of("ada").model_copy(update={"object_scope": ObjectScope(read=["k"])})
    with pytest.raises(errors.PayloadTooLarge, match=named):
        await world.plane.manager.create(auth, CreateEnvironmentRequest(input_objects=inputs))
    assert world.backend.start_times == []
