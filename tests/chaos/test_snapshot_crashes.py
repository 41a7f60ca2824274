"""The daemon is killed at each step of a snapshot, a fork, a pause, a resume and a rollback.

Each step is reached by one known call, which is then repeated as a client would. The random kills
of `test_crashes` hit the same calls between these steps.
"""

import contextlib
import signal
import time
from functools import partial

import pytest

from gateway_client import State, errors
from tests.chaos.armed import SNAPSHOT_STEPS, arm
from tests.harness.daemon import Daemon, mounts_below
from tests.harness.restores import set_aside
from tests.harness.snapshots import output_of, pause_on_disk
from tests.harness.waiting import wait_for

SETTINGS = {
    "warm_pools.enabled": False,
    "cleanup.interval_seconds": 1,
    "snapshots.min_free_memory_percent": 0,
}
TICK = "while :; do date +%s.%N >> ticks; sleep .05; done"


@pytest.fixture
def service():
    daemon = Daemon("podman", SETTINGS)
    daemon.prepare = arm
    with daemon:
        yield daemon
        daemon.assert_no_traceback()


def repeated(call):
    def attempt():
        with contextlib.suppress(errors.ComputeUnavailable):
            return [call()]

    return wait_for(attempt, "a repeat to succeed", 90)[0]


@pytest.mark.timeout(900)
def test_a_kill_at_any_step_loses_nothing_leaks_nothing_and_bills_what_ran(service):
    client, steps_left = service.client, set(SNAPSHOT_STEPS)
    sh, store = partial(output_of, client), service.folder / "data/objects"

    def killed_at(step, call):
        """Return when the daemon was down. A step that this host does not have is left out."""
        if step not in SNAPSHOT_STEPS:
            return None
        steps_left.remove(step)
        (service.folder / "armed").write_text(step)
        # The last kill may still make it fail at first.
        repeated(lambda: service.process.poll() or call())
        assert service.process.wait(90) == -signal.SIGKILL
        down_at = time.time()
        service.start()
        return down_at

    def objects():
        return {each.name for each in store.glob("**/snapshots/snap_*")}

    env = service.create(max_runtime_seconds=3600)
    sh(env, "echo snapshot > f")
    take = partial(client.snapshot_environment, env, idempotency_key="k")
    killed_at("snapshot's object stored", take)
    snapshot_id = repeated(take).snapshot_id

    fork = partial(client.fork_environment, env, 2, idempotency_key="k")
    killed_at("base filled", fork)
    killed_at("child's folder half made", fork)
    killed_at("children running", fork)
    children = repeated(fork)
    for child in children:
        assert sh(child, "cat f") == "snapshot\n"
        client.destroy_environment(child)

    client.start_command(env, TICK)
    pause, resume = (partial(f, env) for f in (client.pause_environment, client.resume_environment))
    sh(env, "until [ -s ticks ]; do sleep .02; done")
    not_running_at = []
    for step, call in (("frozen", pause), ("not yet thawed", resume), ("PAUSED stored", pause)):
        if down_at := killed_at(step, call):
            not_running_at.append(down_at)
            repeated(call)
    if resume().processes_kept:
        sh(env, "n=$(wc -l < ticks); until [ $(wc -l < ticks) -gt $n ]; do sleep .02; done")

    service.settings["snapshots.freeze_seconds"] = 0
    roll_back = partial(client.roll_back_environment, env, snapshot_id)
    ticks = [*map(float, sh(env, "cat ticks").split())]
    not_running_at.append(killed_at("rollback stored", roll_back))
    repeated(roll_back)
    assert sh(env, "echo paused >> f; ls") == "f\n"
    killed_at("pause's object stored", pause)
    repeated(resume)
    not_running_at.append(killed_at("on disk", pause))
    pause_on_disk(service, env)
    killed_at("resumed from disk", resume)
    repeated(resume)

    assert [e.snapshot_id for e in client.list_snapshots(user_id="ada").snapshots] == [snapshot_id]
    wait_for(lambda: objects() == {snapshot_id}, "the other objects to go")
    delete = partial(client.delete_snapshot, snapshot_id, user_id="ada")
    killed_at("snapshot's object deleted", delete)
    repeated(delete)
    [result] = repeated(partial(client.destroy_environment, env)).artifacts
    assert (store / result.object_key).read_text() == "snapshot\npaused\n"
    assert not steps_left

    assert set_aside(service) == set()
    records = {each.environment_id: each for each in client.list_pending_usage().records}
    assert records.keys() == {each.environment_id for each in (env, *children)}
    record = records[env.environment_id]
    intervals = [(a.timestamp(), b.timestamp()) for a, b in record.running_intervals]
    assert record.runtime_seconds == pytest.approx(sum(b - a for a, b in intervals), abs=1e-4)

    def is_billed(moment):
        return any(start <= moment <= end for start, end in intervals)

    # The first kill ends the bill where the freeze began, which is a moment before it held.
    assert all(is_billed(each) or intervals[0][1] < each < not_running_at[0] for each in ticks)
    assert not any(map(is_billed, not_running_at))
    wait_for(
        lambda: not (objects() or service.sandbox_folders() or mounts_below(service.folder)),
        "objects, bases and mounts to go",
        90,
    )
    assert service.containers() == []
    states = {each.state for each in client.list_all_environments().environments}
    assert states <= {State.STOPPED, State.FAILED}
