"""Runtime scopes, runs, and the fence between one root run and the next."""

import hashlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from gateway_client import ComputeUnavailable, InputObject, State, errors
from tests.harness.waiting import wait_for


def test_concurrent_callers_get_one_environment_and_another_user_gets_their_own(service):
    client = service.client
    with ThreadPoolExecutor(12) as pool:
        envs = list(pool.map(lambda _: service.create(runtime_scope_id="s"), range(12)))
    assert len({env.environment_id for env in envs}) == 1
    assert sorted(env.created.reused for env in envs) == [False] + [True] * 11
    theirs = service.create("bob", runtime_scope_id="s")
    assert theirs.environment_id != envs[0].environment_id
    client.destroy_environment(theirs)

    workdir_id = client.create_workdir(user_id="ada").workdir_id
    for name, value in {"workdir_id": workdir_id, "resource_class": "medium"}.items():
        with pytest.raises(errors.ScopeMismatch, match=name):
            service.create(runtime_scope_id="s", **{name: value})
    with pytest.raises(errors.ScopeMismatch, match="egress_policy"):
        service.create(runtime_scope_id="s", egress_policy="deny")
    client.destroy_environment(envs[0])
    assert not service.create(runtime_scope_id="s").created.reused


def test_joining_brings_the_inputs_that_are_missing_and_undoes_no_edit(service):
    def stored(name, path=None):
        (service.folder / "data/objects" / name).write_text(name)
        facts = {"sha256": hashlib.sha256(name.encode()).hexdigest(), "size_bytes": len(name)}
        return InputObject(object_key=name, mount_path=f"/workspace/{path or name}", **facts)

    env = service.create(runtime_scope_id="s", input_objects=[stored("a")])
    service.client.write_file(env, "/workspace/a", "edited ")
    service.create(runtime_scope_id="s", input_objects=[stored("a"), stored("b")])
    assert service.client.execute_command(env, "cat a b").stdout == "edited b"
    service.client.add_inputs(env, [stored("newer", "b")])
    service.create(runtime_scope_id="s", input_objects=[stored("b")])
    assert service.client.read_file(env, "/workspace/b").content == "newer"


def test_the_rules_for_runs(service):
    client = service.client
    with pytest.raises(errors.InvalidRequest, match="runtime_scope_id"):
        client.begin_run(service.create())
    env = service.create(runtime_scope_id="s")
    root = client.begin_run(env, run_id="root")
    assert client.begin_run(env, run_id="root") == root
    with pytest.raises(errors.ScopeBusy, match="root"):
        client.begin_run(env)
    with pytest.raises(errors.RunNotFound, match="parent_run_id"):
        client.begin_run(env, parent_run_id="absent")

    child = client.begin_run(root)
    client.execute_in_session(root, "export KEPT=yes")
    with ThreadPoolExecutor() as pool:
        call = pool.submit(client.execute_in_session, child, "touch began; sleep 900")
        wait_for(partial(service.has_file, env.environment_id, "/workspace/began"), "the call")
        assert client.end_run(child).ended is None
    assert call.result().code == "CommandCancelled"
    assert client.execute_in_session(root, "echo $KEPT").stdout == "yes\n"
    with pytest.raises(errors.RunEnded):
        client.begin_run(child)

    ended = client.end_run(root).ended
    assert [each.logical_path for each in ended.artifacts] == ["/workspace/began"]
    assert client.end_run(root).ended == ended


@pytest.mark.parametrize("keep", [True, False], ids=["kept", "destroyed"])
def test_the_fence_holds_across_a_kill_until_the_worker_has_cleaned_up(service, keep):
    client, create = service.client, partial(service.create, runtime_scope_id="fenced")
    env = create()
    root = client.begin_run(env)
    job = client.start_command(client.begin_run(root), "echo result > f; echo up; sleep 900")
    client.read_command_output(root, job.command_id, wait_seconds=30)
    # A stopped agent cancels nothing, and a file in the store's place lets nothing be stored.
    agent, obstacle = service.agent_pid(env.environment_id), service.folder / "data/objects"
    obstacle /= env.created.artifact_prefix.removesuffix("/artifacts/")
    obstacle.touch()
    os.kill(agent, signal.SIGSTOP)
    try:
        with ThreadPoolExecutor() as pool:
            ending = pool.submit(client.end_run, root, keep_environment=keep)
            wait_for(lambda: client.get_environment_status(env).cleanup_pending, "the fence")
            service.restart(signal.SIGKILL)
        assert isinstance(ending.exception(), ComputeUnavailable)
        with pytest.raises(errors.ScopeCleanupPending):
            client.begin_run(env)
        with pytest.raises(errors.ScopeCleanupPending):
            create()
    finally:
        if keep:
            os.kill(agent, signal.SIGCONT)
        obstacle.unlink()

    wait_for(lambda: not client.get_environment_status(env).cleanup_pending, "the cleanup")
    following = client.begin_run(create())
    assert (following.environment_id == env.environment_id) == keep
    if keep:
        assert client.wait_command(following, job.command_id).code == "CommandCancelled"
    else:
        [usage] = service.usage_of(env)
        assert (service.state_of(env), len(usage.artifacts)) == (State.STOPPED, 1)
