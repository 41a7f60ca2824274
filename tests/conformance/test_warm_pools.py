import signal

from tests.harness.waiting import wait_for


def test_a_spare_becomes_a_users_environment_with_its_inputs_and_variables(service, client, minio):
    [spare] = wait_for(service.spares, "a spare")
    inputs = [minio.put("/workspace/in", b"in "), minio.put("/threads/t2/ro", b"ro ")]
    env = service.create(input_objects=inputs, env={"V": "set"})
    assert (env.environment_id, env.created.from_warm_pool) == (spare, True)
    assert env.created.resource_ref
    assert client.execute_command(env, "cat in /threads/t2/ro; echo $V").stdout == "in ro set\n"
    assert client.destroy_environment(env).usage.command_count == 1
    assert wait_for(service.spares, "the refill") != {spare}


def test_a_spare_that_is_not_empty_is_never_handed_out(service, client):
    [spare] = wait_for(service.spares, "a spare")
    service.make_file(spare, "/__global__/left")
    env = service.create()
    assert not env.created.from_warm_pool
    assert client.list_dir(env, "/__global__").entries == []


def test_a_spare_is_adopted_after_a_kill_and_replaced_when_it_dies(service):
    [spare] = wait_for(service.spares, "a spare")
    service.restart(signal.SIGKILL)
    assert service.spares() == {spare}
    service.kill_agent(spare)
    wait_for(lambda: service.spares() - {spare} and not service.has_sandbox(spare), "a new spare")
