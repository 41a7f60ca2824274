import json
from functools import partial

import pytest
import trio

from gateway_client import errors
from runtime.backends.sandbox import Sandbox
from runtime.egress.policy import Egress
from tests.simulation.fakes import FakeBackend, FakeSandbox
from tests.simulation.world import at_once, outcome_of


def artifacts(world):
    return sorted(content for key, content in world.store.objects.items() if "/art_" in key)


async def test_a_background_command_is_activity_across_a_restart(world, autojump_clock):
    await world.start(cleanup={"idle_timeout_seconds": 100, "interval_seconds": 10})
    env = await world.create()
    await world.call(env, "start_command", command="1000")
    await trio.sleep(500)
    await world.restart()
    await trio.sleep(1000)
    [record] = world.usage_of(env)
    assert 1100 <= record["runtime_seconds"] <= 1112


async def test_a_moved_deadline_outlasts_a_restart_and_a_failed_move_does_nothing(
    world, autojump_clock
):
    await world.start()
    moved, unmoved = [await world.create(max_runtime_seconds=100) for _ in range(2)]
    await world.call(moved, "extend_environment", max_runtime_seconds=500)
    world.database.is_down = True
    with pytest.raises(errors.DatabaseUnavailable):
        await world.call(unmoved, "extend_environment", max_runtime_seconds=500)
    world.database.is_down = False
    await trio.sleep(200)
    assert world.ids_in("RUNNING") == {moved.environment_id}
    await world.restart()
    await trio.sleep(400)
    assert [world.usage_of(env)[0]["runtime_seconds"] for env in (moved, unmoved)] == [500, 100]


@pytest.mark.parametrize("lead", [0.1, 0.02, 0.011, 0.005, 0])
async def test_an_extension_at_the_deadline_is_granted_whole_or_refused(
    world, autojump_clock, lead
):
    await world.start()
    env = await world.create(max_runtime_seconds=100)
    await trio.sleep(100 - lead)
    answer = await outcome_of(world.call(env, "extend_environment", max_runtime_seconds=200))
    is_granted = not isinstance(answer, errors.EnvironmentNotRunning)
    await trio.sleep(50)
    assert world.ids_in("RUNNING") == ({env.environment_id} if is_granted else set())
    await trio.sleep(100)
    assert world.usage_of(env)[0]["runtime_seconds"] == (200 if is_granted else 100)


async def test_a_lowered_deadline_is_reported_though_it_passes_before_the_agent_answers(
    world, autojump_clock, monkeypatch
):
    await world.start()
    env = await world.create(max_runtime_seconds=100)
    await trio.sleep(9.5)
    monkeypatch.setattr(Sandbox, "reconfigure", staticmethod(partial(trio.sleep, 2)))
    lowered = await world.call(env, "extend_environment", max_runtime_seconds=1)
    await trio.sleep(5)
    assert lowered.max_runtime_seconds == world.usage_of(env)[0]["runtime_seconds"] == 10


async def test_syncing_at_intervals_keeps_one_version_and_outlasts_faults(world, autojump_clock):
    await world.start(cleanup={"idle_timeout_seconds": 1000})
    env = await world.create(sync_interval_seconds=60)
    for version in "123":
        world.store.is_down = version == "2"
        await world.write(env, content=version)
        await trio.sleep(100)
        assert artifacts(world) == [b"3" if version == "3" else b"1"]
        await world.restart()
    [listed] = [json.loads(v) for key, v in world.store.objects.items() if key.endswith(".json")]
    assert world.store.objects[listed["artifacts"][0]["object_key"]] == b"3"
    await world.write(env, content="4")
    # A sync is no activity.
    await trio.sleep(1200)
    assert (len(world.usage_of(env)), list(world.store.objects.values())) == (1, [b"4"])


async def test_a_sync_that_a_restart_cuts_short_leaves_no_stray_object(world, autojump_clock):
    await world.start()
    env = await world.create()
    for number in range(20):
        await world.write(env, str(number))
    world.nursery.start_soon(outcome_of, world.call(env, "sync_outputs"))
    await trio.sleep(3)
    await world.restart()
    assert len(artifacts(world)) == 8
    ended = await world.destroy(env)
    assert world.store.objects.keys() == {each.object_key for each in ended.artifacts}


async def test_a_file_that_is_rewritten_during_its_upload_keeps_its_last_version(
    world, autojump_clock, monkeypatch
):
    await world.start()
    env = await world.create()
    await world.write(env, content="old")
    await world.call(env, "sync_outputs")
    await world.write(env, content="half")
    answer = FakeSandbox._do

    async def rewrite_after_reading(sandbox, data, op, **arguments):
        reply = await answer(sandbox, data, op, **arguments)
        if op == "read_chunk":
            sandbox.files["/workspace/f"] = b"HALF"
        return reply

    monkeypatch.setattr(FakeSandbox, "_do", rewrite_after_reading)
    synced = await world.call(env, "sync_outputs")
    assert [each.reason for each in synced.skipped_artifacts] == ["changing"]
    assert (len(synced.artifacts), artifacts(world)) == (1, [b"old"])


async def test_a_destroy_during_a_sync_loses_nothing_and_limits_count_all(world, autojump_clock):
    await world.start(object_storage={"backend": "directory", "max_artifact_files": 2})
    env = await world.create()
    for name in "abc":
        await world.write(env, name, name)
        synced = await world.call(env, "sync_outputs", output_paths=[f"/workspace/{name}"])
    assert (len(synced.artifacts), synced.skipped_artifacts[0].reason) == (2, "too_many_files")
    await world.write(env, "a", "new")
    world.store.upload_seconds = 30
    cut, ended = await at_once(
        world.call(env, "sync_outputs"), world.destroy(env, allow_partial=True)
    )
    assert isinstance(cut, errors.EnvironmentNotRunning)
    assert [world.store.objects[each.object_key] for each in ended.artifacts] == [b"new", b"b"]
    assert [each.logical_path for each in ended.skipped_artifacts] == ["/workspace/c"]


async def test_a_policy_is_placed_only_where_it_is_enforced(world, autojump_clock):
    cluster = FakeBackend(world.nursery, "kubernetes", "kubernetes")
    open_to_all = {"egress": Egress("direct"), "narrows_egress": False}
    world.other_slots = [{"backend": cluster, "capacity": 9, "priority": -1, **open_to_all}]
    await world.start(local={"default_egress_policy": "direct"})
    placed = [await world.create(egress_policy=each) for each in (None, "direct", "deny")]
    assert [env.backend_id for env in placed] == ["kubernetes", "kubernetes", "local"]
    with pytest.raises(errors.BackendUnavailable, match="can enforce deny"):
        await world.create("bob", egress_policy="deny", backend_policy="kubernetes")
