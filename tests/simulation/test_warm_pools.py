from itertools import pairwise

import pytest
import trio

from gateway_client import errors
from runtime.backends.connection import AgentConnection
from tests.simulation.fakes import START_SECONDS
from tests.simulation.world import at_once, audit_event, auth_of


def pool_of(size, **more):
    return {"pools": [{"min_idle": size, "max_idle": size}], **more}


async def filled(world, **sections):
    await world.start(**sections)
    await trio.sleep(5)
    return world.warm_ids


async def test_five_claims_on_a_pool_of_two_give_one_owner_each(world, autojump_clock):
    warm_ids = await filled(world, warm_pools=pool_of(2))
    made = await at_once(*(world.create(user) for user in "abcde"))
    assert len({each.environment_id for each in made}) == 5
    assert {each.environment_id for each in made if each.warm_last_used_at} == warm_ids
    await trio.sleep(60)
    assert (len(world.warm_ids), len(world.backend.start_times)) == (2, 7)


async def test_a_warm_sandbox_is_unbilled_hidden_and_never_reused(world, autojump_clock):
    [warm_id] = await filled(world)
    with pytest.raises(errors.EnvironmentNotFound):
        await world.plane.manager.look_up(auth_of("ada"), warm_id)
    await trio.sleep(100)
    env = await world.create()
    await trio.sleep(7)
    ended = await world.destroy(env)
    assert (env.environment_id, round(ended.usage.runtime_seconds)) == (warm_id, 7)
    await trio.sleep(5)
    assert world.backend.sandboxes.keys() == world.warm_ids != {warm_id}


async def test_a_user_never_waits_for_a_warm_sandbox_that_is_not_ready(world, autojump_clock):
    world.backend.start_seconds = 1000
    await filled(world, warm_pools=pool_of(2))
    world.backend.start_seconds = START_SECONDS
    with trio.fail_after(START_SECONDS + 0.1):
        assert not (await world.create()).warm_last_used_at
    await trio.sleep(300)
    assert len(world.backend.start_times) == 3


async def test_warm_sandboxes_that_keep_failing_back_off_and_degrade_readiness(
    world, autojump_clock
):
    world.backend.refuses_starts = True
    await filled(world)
    await trio.sleep(70)
    pauses = [b - a - START_SECONDS for a, b in pairwise(world.backend.start_times)]
    assert [*map(round, pauses)] == [1, 2, 4, 8, 16, 32]
    assert (world.reason_code, world.plane.readiness.latest().ready) == ("warm_pool_degraded", True)
    world.backend.refuses_starts = False
    await world.plane.pools.refill(*world.plane.pools)
    await trio.sleep(2)
    assert world.reason_code == "ok"


async def test_warm_sandboxes_outlast_a_restart_but_not_a_changed_limit(world, autojump_clock):
    warm_ids = await filled(world)
    await world.restart()
    await trio.sleep(5)
    assert world.ids_in("WARM_IDLE") == warm_ids
    await world.restart(resource_classes={"small": {"memory": "1Gi"}})
    env = await world.create()
    assert world.backend.sandboxes[env.environment_id].spec.resources.memory_bytes == 2**30


@pytest.mark.parametrize("is_claimed", [False, True])
async def test_a_warm_sandbox_that_dies_as_it_is_adopted_is_replaced(
    world, autojump_clock, monkeypatch, is_claimed
):
    [warm_id] = await filled(world)
    sandbox, attach = world.backend.sandboxes[warm_id], AgentConnection.attach

    async def attach_and_die(connection):
        monkeypatch.undo()
        await attach(connection)
        sandbox.die()
        await connection.open_channel.closed.wait()

    monkeypatch.setattr(AgentConnection, "attach", attach_and_die)
    await world.restart()
    if is_claimed:
        assert (await world.create()).environment_id != warm_id
    await trio.sleep(30)
    assert len(world.warm_ids) == 1
    assert warm_id not in world.backend.sandboxes


async def test_a_rebuilt_image_is_a_new_generation(world, autojump_clock):
    await filled(world)
    world.backend.image_version = 2
    await trio.sleep(12)
    env = await world.create()
    assert (env.warm_generation, world.backend.sandboxes[env.environment_id].image_version) == (
        2,
        2,
    )


async def test_an_expired_warm_sandbox_is_not_handed_out_even_before_its_removal(
    world, autojump_clock
):
    settings = {"default_warm_ttl_seconds": 20, "refill_interval_seconds": 1000}
    [warm_id] = await filled(world, warm_pools=settings)
    await trio.sleep(16)
    assert (await world.create()).environment_id != warm_id
    await world.plane.pools.reconcile()
    assert world.ids_in("STOPPED") == {warm_id}


@pytest.mark.parametrize("harm", ["dirty", "lost"])
async def test_an_unfit_warm_sandbox_costs_its_claimer_only_a_cold_start(
    world, autojump_clock, harm
):
    [warm_id] = await filled(world)
    if harm == "dirty":
        world.backend.sandboxes[warm_id].files["/workspace/x"] = b"x"
    else:
        world.backend.lose(warm_id)
    env = await world.create(idempotency_key="k")
    assert (env.state, env.environment_id != warm_id) == ("RUNNING", True)
    assert warm_id in world.ids_in("FAILED", "STOPPED")
    assert world.database.rows("SELECT * FROM exec_pending_usage") == []


async def test_a_warm_sandbox_is_evicted_rather_than_a_user_refused(world, autojump_clock):
    await filled(world, local={"max_global_envs": 2})
    made = [await world.create(resource_class="medium") for _ in range(2)]
    await trio.sleep(15)
    assert (world.warm_ids, world.reason_code) == (set(), "warm_pool_degraded")
    await world.destroy(made[0])
    await trio.sleep(2)
    assert (len(world.ids_in("WARM_IDLE")), world.reason_code) == (1, "ok")


@pytest.mark.parametrize(
    "limit", [{"warm_pool_reserved_capacity_ratio": 0.15}, {"max_warm_envs_global": 3}]
)
async def test_pools_share_what_the_limits_leave(world, autojump_clock, limit):
    pools = [{"min_idle": 10**9}, {"resource_class": "medium"}]
    await filled(world, warm_pools={"pools": pools, **limit})
    pools = world.plane.pools
    assert [pools.count(pool, "WARM_IDLE") for pool in pools] == [2, 1]
    assert next(iter(limit)) in pools.check().problems[0]


async def test_a_smaller_pool_sheds_its_warm_sandboxes(world, autojump_clock):
    await filled(world, warm_pools=pool_of(3))
    await world.restart(warm_pools={"pools": [{"max_idle": 2, "idle_timeout_seconds": 60}]})
    assert len(world.warm_ids) == 2
    await trio.sleep(70)
    assert len(world.warm_ids) == 1


@pytest.mark.parametrize("settings", [pool_of(0), {"enabled": False}])
async def test_without_the_default_pool_the_service_is_degraded(world, autojump_clock, settings):
    assert await filled(world, warm_pools=settings) == set()
    assert world.plane.pools.check().required_default_pool == "degraded"
    assert (await world.create()).state == "RUNNING"


async def test_a_drained_pool_stays_empty_across_a_restart(world, autojump_clock):
    await filled(world)
    await world.plane.pools.set_enabled(*world.plane.pools, False, audit_event())
    await world.restart()
    with pytest.raises(errors.Conflict, match="drained"):
        await world.plane.pools.refill(*world.plane.pools)
    await trio.sleep(30)
    assert world.backend.sandboxes == {}


async def test_a_pool_grows_to_a_burst_within_its_limits_and_shrinks_again(world, autojump_clock):
    limits = {"max_warm_envs_global": 4, "warm_pool_reserved_capacity_ratio": 1}
    await filled(world, warm_pools=limits, local={"max_global_envs": 20})
    for user in "abc":
        await world.destroy(await world.create(user))
    await trio.sleep(30)
    assert len(world.warm_ids) == 1, "one after another is no burst"
    for users, warm in (("abc", 3), ("abcdef", 4)):
        for env in await at_once(*map(world.create, users)):
            await world.destroy(env)
        await trio.sleep(30)
        assert len(world.warm_ids) == warm
    assert world.reason_code == "ok"
    await trio.sleep(700)
    assert len(world.warm_ids) == 1
