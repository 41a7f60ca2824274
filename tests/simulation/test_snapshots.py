"""The rules of snapshots, forks and pauses, and what racing calls and restarts make of them."""

import contextlib
import json
import os
import random
from datetime import datetime
from functools import partial
from types import SimpleNamespace

import pytest
import trio
from structlog.contextvars import clear_contextvars, get_contextvars

from daemon.api.invoke import Invoker
from daemon.api.throttle import Throttle, ThrottleSettings
from gateway_client import errors
from gateway_client.contract import tools
from runtime.concurrency.pipe import reading_from
from supervisor.environments.task.running import Running
from supervisor.objects.digest import Digest
from supervisor.objects.store import source_of
from supervisor.snapshots import objects
from supervisor.store import environments
from tests.simulation.fakes import FreezingBackend
from tests.simulation.world import at_once, auth_of, outcome_of

HISTORIES = int(os.environ.get("PAUSE_HISTORIES", 4))
either_backend = pytest.mark.parametrize("freezes", [False, True], ids=["on disk", "frozen"])


@pytest.fixture(autouse=True)
def uncompressed(monkeypatch):
    """Compression runs in threads, which a virtual clock would not wait for."""

    async def upload(store, key, content, check_size):
        async with reading_from(content) as read:
            await (digest := Digest()).add(data := await read(2**16))
        check_size(digest.size)
        await store.upload(key, None, source_of(data))
        return digest

    monkeypatch.setattr(objects, "upload", upload)
    monkeypatch.setattr(
        objects, "download", lambda to, row, sink: to.download(row.object_key, sink)
    )


async def start(world, freezes=False, room=8, **snapshots):
    if freezes:
        world.backend = FreezingBackend(world.nursery)
    await world.start(
        local={"max_global_envs": room, "max_envs_per_user": room},
        warm_pools={"enabled": False},
        snapshots={"min_free_memory_percent": 0} | snapshots,
    )


async def with_a_file(world, content="result", **fields):
    await world.write(env := await world.create(**fields), content=content)
    return env


async def as_ada(world, tool, **fields):
    invoker = Invoker(world.plane, Throttle(ThrottleSettings()), {})
    return await invoker.invoke(auth_of("ada"), tool, fields, request_id="r")


def stored(world):
    return [key for key in world.store.objects if "/snapshots/" in key]


def results_of(world, env):
    [record] = world.usage_of(env)
    artifacts = json.loads(record["output_manifest_json"])["artifacts"]
    return [world.store.objects[each["object_key"]] for each in artifacts]


async def test_limits_count_paused_environments_and_an_expiry_frees_room(world, autojump_clock):
    await start(world, max_per_user=2, max_bytes_per_user=1000, max_expiry_seconds=100)
    env, large = await with_a_file(world), await with_a_file(world, "x" * 980)
    take = partial(world.call, env, "snapshot_environment")
    first, again = await at_once(*(take(idempotency_key="k", expires_in_seconds=999) for _ in "ab"))
    assert (first, (first.expires_at - first.created_at).seconds) == (again, 100)
    with pytest.raises(errors.IdempotencyKeyReused):
        await take(idempotency_key="k", expires_in_seconds=5)
    for tool in ("snapshot_environment", "pause_environment"):
        with pytest.raises(errors.SnapshotLimitReached, match="bytes left"):
            await world.call(large, tool)
    await world.run_for(large, 1)

    await world.write(large)
    await world.call(large, "pause_environment")
    listed = await as_ada(world, tools.LIST_SNAPSHOTS)
    assert (listed.snapshots, listed.used_bytes) == ([first], 2 * first.size_bytes)
    for tool in ("snapshot_environment", "pause_environment"):
        with pytest.raises(errors.SnapshotLimitReached, match="has 2 snapshots"):
            await world.call(env, tool)
    await world.call(await world.create("bob"), "snapshot_environment")

    await trio.sleep(200)
    with pytest.raises(errors.SnapshotNotFound):
        await world.create(snapshot_id=first.snapshot_id)
    assert (stored(world), (await world.row(large)).stop_reason) == ([], "expired")
    assert results_of(world, large) == [b"result"]
    await take()


async def test_a_fork_starts_all_of_its_children_or_none(world, autojump_clock, monkeypatch):
    await start(world, room=4)
    parent = await with_a_file(world)
    fork = partial(world.call, parent, "fork_environment", idempotency_key="k")
    with pytest.raises(errors.TooManyEnvironments, match="room for 3 of 4"):
        await fork(count=4)

    async def second_fails(spec, start=world.backend.start):
        is_second = len(world.backend.start_times) == 2
        reference = await start(spec)
        if is_second:
            await trio.sleep(5)
            raise errors.BackendUnavailable("injected")
        return reference

    monkeypatch.setattr(world.backend, "start", second_fails)
    with pytest.raises(errors.BackendUnavailable, match="injected"):
        await fork(count=3)
    await trio.sleep(10)
    assert (len(world.ids_in("FAILED")), [*world.backend.sandboxes]) == (3, [parent.environment_id])
    assert world.database.rows("SELECT * FROM exec_pending_usage") == []

    forked, joined = await at_once(fork(count=3), fork(count=3))
    await world.restart()
    assert forked == joined == await fork(count=3)
    for child in forked.environments:
        assert world.backend.sandboxes[child.environment_id].files == {"/workspace/f": b"result"}
    await trio.sleep(60)
    assert (len(world.ids_in("RUNNING")), stored(world)) == (4, [])


@either_backend
async def test_a_pause_stops_the_bill_and_the_deadline(world, autojump_clock, freezes):
    await start(world, freezes, freeze_seconds=300)
    env = await with_a_file(world, max_runtime_seconds=100)
    for seconds, is_kept in ((200, freezes), (400, False)):
        await trio.sleep(30)
        await at_once(*(world.call(env, "pause_environment") for _ in "ab"))
        await world.restart()
        await trio.sleep(seconds)
        assert (env.environment_id in world.backend.sandboxes) == is_kept
        for resumed in await at_once(*(world.call(env, "resume_environment") for _ in "ab")):
            assert (resumed.processes_kept, round(resumed.runtime_seconds) % 30) == (is_kept, 0)
    await trio.sleep(100)
    [record] = world.usage_of(env)
    intervals = [[*map(datetime.fromisoformat, e)] for e in json.loads(record["intervals_json"])]
    lengths = [(end - begin).total_seconds() for begin, end in intervals]
    assert ([*map(round, lengths)], round(sum(lengths), 6)) == ([30, 30, 40], 100)
    assert (record["runtime_seconds"], results_of(world, env)) == (100, [b"result"])
    assert stored(world) == []


async def test_frozen_ones_give_way_and_a_resume_waits_for_room(world, autojump_clock):
    await start(world, freezes=True, room=2)
    older, newer = await with_a_file(world), await with_a_file(world)
    for env in (older, newer):
        await world.call(env, "pause_environment")
    first = await world.create("bob")
    await trio.sleep(10)
    assert {*world.backend.sandboxes} == {newer.environment_id, first.environment_id}

    world.store.is_down = True
    second = await world.create("bob", backend_policy="local")
    with pytest.raises(errors.CapacityExhausted):
        await world.call(newer, "resume_environment")
    await trio.sleep(10)
    assert (await world.row(newer)).processes_kept, "they were ended for a store that is down"
    world.store.is_down = False

    async def make_room():
        await trio.sleep(50)
        await world.destroy(second)

    resume = partial(world.call, older, "resume_environment", wait_seconds=100)
    world.backend.refuses_starts = True
    refused, _ = await at_once(resume(), make_room())
    assert (type(refused), world.ids_in("PAUSED")) == (
        errors.BackendUnavailable,
        {older.environment_id, newer.environment_id},
    )
    world.backend.refuses_starts = False
    assert (await resume()).runtime_seconds < 2
    await world.destroy(older)
    assert results_of(world, older) == [b"result"]


async def test_a_resume_finds_out_that_a_frozen_sandbox_is_lost(world, autojump_clock):
    await start(world, freezes=True)
    await world.call(env := await with_a_file(world), "pause_environment")
    world.backend.lose(env.environment_id)
    with pytest.raises(errors.EnvironmentNotRunning, match="lost"):
        await world.call(env, "resume_environment")
    assert (await world.destroy(env)).artifacts_lost


async def test_a_pause_that_a_crash_cut_short_can_be_resumed_at_once(world, autojump_clock):
    await start(world, freezes=True)
    await world.run_for(env := await with_a_file(world), 1)
    await world.stop()
    await world.backend.freeze(env.environment_id)
    await trio.sleep(50)
    await world.start()
    assert (await world.call(env, "resume_environment")).runtime_seconds < 2
    await world.run_for(env, 1)
    assert (await world.destroy(env)).usage.command_count == 2


async def test_a_restarted_task_pauses_one_that_is_frozen(world, autojump_clock, monkeypatch):
    await start(world, freezes=True)
    paused = await world.call(env := await with_a_file(world), "pause_environment")
    with monkeypatch.context() as patch:
        patch.setattr(world.backend, "thaw", lambda _: None)
        patch.setattr(Running, "serve", None)
        await world.call(env, "resume_environment")
        await trio.sleep(50)
    assert world.supervisor.restarts["environment"] == 1
    # The fixture allows no further one.
    world.supervisor.records["environment"].restarts = 0
    status = await world.call(env, "get_environment_status")
    assert (status.state, status.runtime_seconds) == ("PAUSED", paused.runtime_seconds)
    assert (await world.call(env, "resume_environment")).processes_kept


async def test_no_command_still_runs_once_a_paused_one_is_stopping(world, autojump_clock):
    await start(world, freezes=True)
    await world.call(env := await with_a_file(world), "start_command", command="100")
    await world.call(env, "pause_environment")
    world.store.refuses_artifacts = True
    await outcome_of(world.destroy(env))
    assert (await world.row(env)).state == "STOPPING_FAILED"
    [command] = (await world.call(env, "get_environment_history")).commands
    assert command.status == "unknown"


async def test_the_agent_knows_of_a_reported_loss_before_the_resume_is_stored(
    world, autojump_clock, monkeypatch
):
    await start(world, freezes=True)
    env, states = await world.create(), []
    await world.call(env, "pause_environment")
    sandbox = world.backend.sandboxes[env.environment_id]
    answer = sandbox._do

    async def noting(data, op, **arguments):
        if arguments.get("restart_is_known"):
            states.append((await world.row(env)).state)
        return await answer(data, op, **arguments)

    monkeypatch.setattr(sandbox, "_do", noting)
    sandbox.die()
    assert not (await world.call(env, "resume_environment")).processes_kept
    assert states[0] == "PAUSED"


async def test_a_host_that_is_short_of_memory_keeps_none_frozen(world, autojump_clock):
    await start(world, freezes=True, min_free_memory_percent=100)
    for _ in range(3):
        await world.call(await with_a_file(world), "pause_environment")
    await trio.sleep(100)
    assert (world.backend.sandboxes, len(stored(world))) == ({}, 3)


async def test_many_that_expire_together_do_not_crowd_the_host(world, autojump_clock):
    await start(world, room=2)
    environments, most = [], 0
    for _ in range(20):
        environments.append(env := await with_a_file(world))
        await world.call(env, "pause_environment", expires_in_seconds=100)
    await trio.sleep(5)
    await world.stop()
    await trio.sleep(100)
    await world.start()
    for _ in range(100):
        await trio.sleep(1)
        most = max(most, sum(each.is_alive for each in world.backend.sandboxes.values()))
    assert [results_of(world, env) for env in environments] == [[b"result"]] * 20
    assert most < 12


@either_backend
@pytest.mark.parametrize("seed", range(HISTORIES))
async def test_racing_calls_and_restarts_lose_no_file_and_leave_nothing(
    world, autojump_clock, freezes, seed
):
    rng = random.Random(seed)
    await start(world, freezes, freeze_seconds=rng.choice([0, 1, 100]))
    env = await with_a_file(world, max_runtime_seconds=rng.choice([10, 1000]))
    snapshot_id = (await world.call(env, "snapshot_environment")).snapshot_id
    calls = [
        *[partial(world.call, env, "pause_environment", expires_in_seconds=30)] * 2,
        *[partial(world.call, env, "resume_environment")] * 3,
        partial(world.call, env, "roll_back_environment", snapshot_id=snapshot_id),
        partial(world.call, env, "snapshot_environment", expires_in_seconds=1),
        partial(world.call, env, "fork_environment", count=2, max_runtime_seconds=5),
        partial(world.run_for, env, 1),
    ]

    async def soon(call):
        await trio.sleep(rng.choice([0, 0, 0.005, 0.015, 0.03, 1]))
        assert not isinstance(await outcome_of(call()), errors.InternalError)

    for number in range(8):
        with trio.fail_after(100), trio.move_on_after(rng.choice([0.02, 1.02, 999, 999])) as cut:
            chosen = rng.choices(calls, k=3) + [partial(world.destroy, env)] * (number == 7)
            await at_once(*map(soon, chosen))
        if cut.cancelled_caught:
            await world.restart()
    await as_ada(world, tools.DELETE_SNAPSHOT, snapshot_id=snapshot_id)
    await outcome_of(world.destroy(env))
    await trio.sleep(100)

    assert (world.backend.sandboxes, stored(world)) == ({}, [])
    started = [SimpleNamespace(environment_id=each) for each in world.ids_in("STOPPED")]
    assert len(started) % 2 == 1, "a fork has started one child of two"
    assert [results_of(world, each) for each in started] == [[b"result"]] * len(started)


@pytest.mark.parametrize("restarts", [False, True])
async def test_one_on_disk_has_no_task_until_it_is_resumed_or_expires(
    world, autojump_clock, restarts
):
    await start(world)
    await trio.sleep(1)
    tasks = trio.lowlevel.current_statistics().tasks_living
    resumed, expiring, ended = made = [await with_a_file(world) for _ in range(3)]
    first_paused = trio.current_time()
    for env in made:
        await as_ada(
            world,
            tools.PAUSE_ENVIRONMENT,
            environment_id=env.environment_id,
            expires_in_seconds=100,
        )
    await trio.sleep(10)
    if restarts:
        await world.restart()
        await trio.sleep(1)
    registry = world.plane.registry
    assert trio.lowlevel.current_statistics().tasks_living == tasks
    assert (list(registry), registry.dormant_counts.total()) == ([], 3)

    resume = partial(as_ada, world, tools.RESUME_ENVIRONMENT, environment_id=resumed.environment_id)
    assert [each.state for each in await at_once(resume(), resume())] == ["RUNNING"] * 2
    assert len((await world.destroy(ended)).artifacts) == 1
    assert registry.dormant_counts.total() == 1
    await trio.sleep_until(first_paused + 99)
    assert (await world.row(expiring)).state == "PAUSED"
    await trio.sleep(20)
    assert ((await world.row(expiring)).stop_reason, len(world.usage_of(expiring))) == (
        "expired",
        1,
    )
    assert registry.dormant_counts.total() == 0


@pytest.mark.parametrize(
    ("fault", "late_seconds"), [(errors.DatabaseUnavailable("full"), 20), (ValueError("bad"), 65)]
)
async def test_a_paused_row_that_fails_to_load_expires_later_and_harms_no_other(
    world, autojump_clock, monkeypatch, fault, late_seconds
):
    await start(world)
    env, other = await with_a_file(world), await world.create()
    await world.call(env, "pause_environment", expires_in_seconds=100)
    due = trio.current_time() + 100
    await trio.sleep(10)
    await world.restart()
    await trio.sleep(1)
    load, faults = environments.load, [fault]

    def fail_once(*arguments):
        if faults:
            raise faults.pop()
        return load(*arguments)

    monkeypatch.setattr(environments, "load", fail_once)
    assert (await world.run_for(other, 100)).exit_code == 0
    await trio.sleep_until(due + late_seconds)
    assert (faults, (await world.row(env)).stop_reason) == ([], "expired")
    await trio.sleep(10)
    assert results_of(world, env) == [b"result"]


async def test_a_command_is_logged_without_its_text_unless_the_variables_are_known(
    world, autojump_clock
):
    async def logged():
        clear_contextvars()
        with contextlib.suppress(errors.EnvironmentNotRunning):
            await world.run_for(env, 12)
        assert get_contextvars()["command_length"] == 2
        return get_contextvars().get("command_preview")

    await start(world)
    env = await world.create()
    assert await logged() == "12"
    await world.call(env, "pause_environment")
    await trio.sleep(10)
    assert await logged() is None
    await world.destroy(env)
    await trio.sleep(1)
    assert await logged() is None


async def test_forks_do_not_grow_a_pool(world, autojump_clock):
    limits = {"max_warm_envs_global": 4, "warm_pool_reserved_capacity_ratio": 1}
    await world.start(warm_pools=limits, local={"max_global_envs": 20, "max_envs_per_user": 20})
    await trio.sleep(5)
    await world.call(await world.create(), "fork_environment", count=4)
    await trio.sleep(30)
    assert len(world.warm_ids) == 1
