"""An environment's history: who may read it, what it hides, its bounds, and restarts."""

import signal

import pytest

from gateway_client import EnvironmentRef, errors, routes
from gateway_client.contract.history import CommandRecord
from supervisor.store.events import KEPT
from tests.harness.daemon import Daemon
from tests.harness.waiting import wait_for


def test_only_the_owner_reads_it_and_gets_none_of_the_operators_fields(service):
    env = service.create()
    shown = service.post("get_environment_history", environment_id=env.environment_id).json()
    assert shown["environment"]["state"] == "RUNNING"
    assert {"resource_ref", "uses_image"}.isdisjoint({*shown, *shown["environment"]})
    with pytest.raises(errors.NotOwner):
        service.client.get_environment_history(EnvironmentRef(env.environment_id, "bo", "t1"))


def test_no_variable_and_nothing_that_looks_like_a_secret_is_stored(service):
    client, pem = service.client, "first-line-0001\nsecond-line-0002"
    env = service.create(env={"PEM": pem})
    own = {"env": {"OWN": "own-value-0003"}}
    leak = 'echo "$PEM" $OWN password=hunter0004'
    client.execute_command(env, f"({leak}; seq 999; {leak}) >&2\necho next-line-0005", **own)
    client.wait_command(env, client.start_command(env, f"{leak} >&2", **own).command_id)
    client.run_python(env, "import os; raise ValueError(os.environ['PEM'])")
    history = client.get_environment_history(env)
    assert all("[redacted]" in each.stderr_head for each in history.commands)
    assert "ValueError" in history.commands[2].stderr_head
    stored = b"".join(each.read_bytes() for each in service.folder.glob("data/exec_service.db*"))
    assert b"[redacted]" in stored
    for secret in (*pem.split(), "own-value-0003", "hunter0004", "next-line-0005"):
        assert secret.encode() not in stored


def test_it_keeps_the_latest_commands_and_one_that_still_runs(service):
    client, env, kept = service.client, service.create(), KEPT[CommandRecord]
    client.start_command(env, "sleep 600")
    for number in range(kept + 5):
        client.execute_command(env, f": {number}")
    summaries = [each.summary for each in client.get_environment_history(env).commands]
    assert summaries == ["sleep 600", *(f": {number}" for number in range(5, kept + 5))]


def test_a_repeated_call_is_one_command(service):
    client, env = service.client, service.create()
    for _ in range(2):
        for _repeat in range(2):
            client.execute_command(env, "echo why >&2; exit 3", idempotency_key="once")
        [command] = client.get_environment_history(env).commands
        assert (command.exit_code, command.stderr_head, command.seconds > 0) == (3, "why\n", True)


def test_a_refused_repeat_leaves_a_running_command_as_it_is(service):
    client, env = service.client, service.create()
    client.start_command(env, "sleep 600", idempotency_key="once")
    with pytest.raises(errors.IdempotencyKeyReused):
        client.start_command(env, "true", idempotency_key="once")
    assert [each.status for each in client.get_environment_history(env).commands] == ["running"]


def test_a_search_follows_a_warm_sandbox_to_its_user_and_pages(service):
    made = [service.create("ada", "paged", labels={"batch": "b1"}) for _ in range(3)]
    for term in ("paged", "batch", "b1", "batch=b1"):
        first = service.client.admin(routes.ENVIRONMENTS, search=term, limit=2)
        rest = service.client.admin(
            routes.ENVIRONMENTS, search=term, before_id=first.next_before_id
        )
        found = [each.environment_id for each in first.environments + rest.environments]
        assert found == [each.environment_id for each in reversed(made)]


@pytest.mark.root
def test_it_shows_the_end_of_a_command_that_was_frozen_during_a_restart():
    settings = {"warm_pools.enabled": False, "snapshots.min_free_memory_percent": 0}
    with Daemon("podman", settings) as service:
        client, env = service.client, service.create()
        client.start_command(env, "until [ -e go ]; do sleep 0.01; done; exit 7")
        assert client.get_environment_history(env).commands[0].status == "running"
        assert client.pause_environment(env).processes_kept
        service.restart()
        assert client.resume_environment(env).processes_kept
        assert client.get_environment_history(env).commands[0].status == "running"
        client.write_file(env, "/workspace/go", "")
        wait_for(lambda: client.get_environment_history(env).commands[0].exit_code == 7, "its end")


def test_it_outlasts_a_crash_and_is_deleted_when_it_is_old():
    with Daemon(settings={"cleanup.interval_seconds": 0.2}) as service:
        client, env = service.client, service.create()
        client.start_command(env, "until [ -e go ]; do sleep 0.01; done; exit 7")
        assert client.get_environment_history(env).commands[0].status == "running"
        [pool] = client.admin(routes.WARM_POOLS).pools
        client.admin(routes.RESIZE_POOL, pool_key=pool.pool_key, min_idle=0)
        service.restart(signal.SIGKILL)
        assert client.admin(routes.WARM_POOLS).pools[0].min_idle == 0
        client.write_file(env, "/workspace/go", "")
        wait_for(lambda: client.get_environment_history(env).commands[0].exit_code == 7, "its end")
        client.destroy_environment(env)
        service.settings["cleanup.history_days"] = 1e-9
        service.restart()
        wait_for(lambda: not client.get_environment_history(env).commands, "the pruning")
        history = client.get_environment_history(env)
        assert (history.states, history.bill.billed_minutes, history.files.stored_count) == (
            [],
            1,
            1,
        )
