from daemon.logs import FIELDS
from gateway_client import State
from tests.harness.waiting import wait_for


def test_the_probes_are_open_and_tell_no_details(service):
    service.create()
    assert service.http.get("/health").json() == {"status": "ok", "active_envs": 1}
    ready = service.http.get("/ready?from=balancer").json()
    assert ready == {"ready": True, "degraded": False, "reason_code": "ok"}
    assert "/tools/read_file" in service.http.get("/openapi.json").json()["paths"]


def test_readiness_follows_the_object_store(service):
    objects = service.folder / "data/objects"
    objects.rename(objects.with_name("away"))
    objects.touch()
    try:
        assert service.client.readiness().reason_code == "object_storage_unreachable"
        assert service.http.get("/ready").status_code == 503
        assert service.post("create_environment").status_code == 503
    finally:
        objects.unlink()
        objects.with_name("away").rename(objects)
    service.create()
    assert service.client.check_ready()


def test_usage_is_pending_until_it_is_settled(service):
    client, env = service.client, service.create()
    client.destroy_environment(env)
    [record] = service.usage_of(env)
    assert client.mark_artifacts_registered(environment_id=env.environment_id).updated == 1
    assert [client.mark_usage_settled(usage_ids=[record.id]).updated for _ in "12"] == [1, 0]
    assert service.usage_of(env) == []
    [settled] = client.list_pending_usage(settled=1).records
    assert (settled.id, settled.artifacts_registered) == (record.id, True)


def test_environments_are_filtered_and_paged(service):
    thread = "t'; DROP TABLE exec_environments; --"
    ids = [service.create(thread_id=thread).environment_id for _ in range(3)]
    service.create()
    query = {"thread_id": thread, "state": State.RUNNING, "limit": 2}
    first = service.client.list_all_environments(**query)
    second = service.client.list_all_environments(**query, before_id=first.next_before_id)
    assert [each.environment_id for each in first.environments + second.environments] == ids[::-1]
    assert second.next_before_id is None


def test_logs_are_json_with_ids_and_without_content_or_secrets(service):
    env = service.create(env={"V": "private-1"})
    service.client.write_file(env, "/workspace/f", "private-2")
    command = 'API_KEY=private-3 cat f\necho \'\n{"event": "forged"}\''
    body = service.signed("execute_command", environment_id=env.environment_id, command=command)
    service.http.post("/tools/execute_command", json=body, headers={"X-Request-Id": "trace-7"})

    [line] = wait_for(
        lambda: [each for each in service.log_lines() if each["request_id"] == "trace-7"], "the log"
    )
    assert (line["operation"], line["status"], line["exit_code"]) == ("execute_command", 200, 0)
    assert (line["environment_id"], line["user_id"]) == (env.environment_id, "ada")
    assert all(set(FIELDS) < each.keys() for each in service.log_lines())
    secrets = (service.secret, service.admin_token, body["auth_context"]["token"])
    assert [each for each in (*secrets, "private-", "forged") if each in service.log_text()] == []
