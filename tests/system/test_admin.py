import contextlib
import io
import json
import re
import shutil

import pytest

from daemon.__main__ import main
from daemon.cli.tables import print_answer
from daemon.logs import FIELDS
from gateway_client import State, errors, routes
from tests.harness.daemon import Daemon
from tests.harness.forks import run_forked
from tests.harness.requests import ODD_VALUES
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


def test_registration_failures_are_counted_until_the_gateway_may_give_up(service):
    env = service.create()
    service.client.destroy_environment(env)
    report = {"environment_id": env.environment_id, "error": "db down", "max_retries": 2}
    marks = [service.client.admin(routes.MARK_ARTIFACT_REGISTRATION_FAILED, **report) for _ in "12"]
    assert [each.artifacts_unregistered for each in marks] == [False, True]
    [record] = service.usage_of(env)
    assert (record.artifact_registration_retry_count, record.settled) == (2, False)
    assert record.artifact_registration_error == "db down"
    with pytest.raises(errors.NotFound):
        service.client.admin(routes.MARK_ARTIFACT_REGISTRATION_FAILED, usage_id=999)


@pytest.mark.parametrize(
    ("close", "reopen", "reason_code"),
    [
        ("maintenance?enabled=true", "maintenance?enabled=false", "maintenance"),
        ("backends/local/drain", "backends/local/resume", "no_backend_available"),
    ],
)
def test_closing_refuses_new_environments_and_is_audited(service, close, reopen, reason_code):
    env, headers = service.create(), {"X-Admin-Token": service.admin_token}
    closed = service.http.post(f"/admin/{close}", headers=headers).json()
    try:
        assert service.http.get("/ready").json()["reason_code"] == reason_code
        assert (service.post("create_environment").status_code, service.warm_ids()) == (503, set())
        [pool] = service.client.admin(routes.WARM_POOLS, backend_type="local").pools
        refill = service.http.post(f"/admin/warm-pools/{pool.pool_key}/refill", headers=headers)
        assert refill.status_code == 409
        assert service.client.execute_command(env, "echo on").stdout == "on\n"
    finally:
        service.http.post(f"/admin/{reopen}", headers=headers).raise_for_status()
    wait_for(service.warm_ids, "a warm sandbox")
    page = service.client.admin(routes.AUDIT_LOG, limit=2)
    assert [each.status for each in page.entries] == ["success", "failed"]
    older = service.client.admin(routes.AUDIT_LOG, before_id=page.next_before_id).entries[0]
    assert (older.request_id, older.actor) == (closed["request_id"], "admin")


def test_a_pool_is_drained_and_resumed_and_a_warm_sandbox_destroyed(service):
    admin = service.client.admin
    [warm_id] = wait_for(service.warm_ids, "a warm sandbox")
    assert admin(routes.DESTROY, environment_id=warm_id).usage.runtime_seconds == 0
    [pool] = admin(routes.WARM_POOLS, image="default", enabled=True).pools
    drained = admin(routes.DRAIN_POOL, pool_key=pool.pool_key)
    assert (drained.enabled, drained.current_idle, drained.current_warming) == (False, 0, 0)
    assert service.http.get("/ready").json()["reason_code"] == "warm_pool_degraded"
    assert admin(routes.RESUME_POOL, pool_key=pool.pool_key).current_warming == 1
    assert admin(routes.WARM_POOLS, resource_class="large").pools == []


def test_the_operator_ends_what_is_stuck_and_the_summary_shows_it(service):
    admin, stuck = service.client.admin, []
    for _ in range(2):
        stuck.append(env := service.create(thread_id="stuck", budget_snapshot={"plan": "lab"}))
        service.client.execute_command(env, "echo s > small; truncate -s 2G big")
        with pytest.raises(errors.Conflict):
            admin(routes.RETRY, environment_id=env.environment_id)
    report = admin(routes.CLEANUP, older_than_seconds=0)
    assert report.idle == sorted(each.environment_id for each in stuck)
    assert admin(routes.STATS).environments["STOPPING_FAILED"] == 2

    with pytest.raises(errors.ArtifactLimitExceeded, match="/workspace/smal is not there"):
        admin(
            routes.RETRY, environment_id=stuck[0].environment_id, output_paths=["/workspace/smal"]
        )
    agreed = admin(routes.RETRY, environment_id=stuck[0].environment_id, allow_partial=True)
    forced = admin(routes.DESTROY, environment_id=stuck[1].environment_id)
    assert [(len(e.artifacts), e.artifacts_lost) for e in (agreed, forced)] == [
        (1, False),
        (1, True),
    ]
    entries = admin(routes.AUDIT_LOG, operation="force_destroy").entries
    assert (entries[0].request_id, entries[0].payload["artifacts_lost"]) == (
        forced.request_id,
        True,
    )
    totals = admin(routes.USAGE_SUMMARY, group_by="plan", since="2020-01-01").groups[-1]
    assert (totals.key, totals.runs, totals.billed_minutes, totals.failures) == ("lab", 2, 2, 1)


def test_a_smoke_test_leaves_no_bill_and_no_object(service):
    report = service.client.smoke_test(user_id="ada", thread_id="t1")
    assert (report.ok, [each.name for each in report.steps]) == (
        True,
        ["create", "execute", "destroy"],
    )
    assert service.usage_of(report) == []
    assert not list(service.folder.glob(f"data/objects/jobs/{report.environment_id}/*/*"))


def test_a_restore_brings_back_usage_and_reuses_no_sandbox_and_no_id():
    with Daemon() as service:
        early = service.create()
        service.client.destroy_environment(early)
        warm_ids = wait_for(service.warm_ids, "a warm sandbox")
        assert "_last_backup_timestamp_seconds 0.0\n" in service.http.get("/metrics").text
        backup = service.client.admin(routes.BACKUP)
        made_at = service.client.admin(routes.STORAGE_STATS).last_backup_at
        claimed, late = service.create(), service.create(resource_class="medium")
        assert claimed.environment_id in warm_ids
        service.client.destroy_environment(late)
        [forgotten] = service.usage_of(late)
        service.stop()
        for file in service.folder.glob("data/exec_service.db*"):
            file.unlink()
        shutil.copy(backup.path, service.folder / "data/exec_service.db")
        service.start()
        [gauge] = re.findall(r"(?m)^\w+_last_backup_\w+ (.*)", service.http.get("/metrics").text)
        assert float(gauge) == made_at.timestamp()
        assert " (0.0 hours ago)" in admin_command(service, "storage-stats")[1]
        assert len(service.usage_of(early)) == 1
        service.client.destroy_environment(bobs := service.create("bob"))
        assert bobs.environment_id != claimed.environment_id
        assert service.usage_of(bobs)[0].id > forgotten.id


def test_workspaces_that_are_out_of_sight_stop_the_start():
    with Daemon() as service:
        env = service.create()
        service.client.write_file(env, "/workspace/f", "kept")
        service.stop()
        service.settings["local.runtime_root"] = "elsewhere"
        assert service.launch().wait(60) != 0
        assert "users' workspaces should be in" in service.log_text()
        del service.settings["local.runtime_root"]
        service.start()
        assert len(service.client.destroy_environment(env).artifacts) == 1


def admin_command(service, *arguments):
    variables = {"EXECUTION_SERVICE_URL": service.url, "EXECUTION_ADMIN_TOKEN": service.admin_token}
    return run_forked(main, variables, "admin", *arguments)


def test_the_admin_command_prints_tables_and_json(service):
    env = service.create("[bold]x\x9b31m", "cli")
    status, table = admin_command(service, "environments", "--thread-id", "cli")
    assert (status, table.splitlines()[1].split()[:3]) == (
        0,
        [env.environment_id, "RUNNING", r"[bold]x\x9b31m"],
    )
    ended = json.loads(admin_command(service, "destroy", env.environment_id, "--json")[1])
    [record] = service.usage_of(env)
    assert ended["usage"]["runtime_seconds"] == record.runtime_seconds
    assert admin_command(service, "mark-settled", str(record.id))[1].split() == ["updated", "1"]
    assert admin_command(service, "maintenance", "off")[1].split() == ["enabled", "no"]
    status, said = admin_command(service, "usage-summary", "--from", "yesterday")
    assert (status, said.startswith("error: ")) == (1, True)


def test_every_answer_that_needs_no_argument_can_be_shown(service):
    service.create()
    for route in routes.ROUTES:
        needs_more = any(field.is_required() for field in route.request.model_fields.values())
        if route.needs_token and not needs_more and not route.name.startswith(("mark", "revoke")):
            answer = service.client.admin(route)
            with contextlib.redirect_stdout(io.StringIO()) as shown:
                print_answer(answer)
            assert answer.request_id.startswith("req_") and shown.getvalue().strip(), route.name


@pytest.mark.parametrize("route", [r for r in routes.ROUTES if r.needs_token], ids=lambda r: r.name)
def test_no_value_in_any_field_gives_a_500(service, route):
    path = route.path.format_map(dict.fromkeys(route.path_fields, "x%00%ff"))
    for name, field in route.request.model_fields.items():
        for value in [*ODD_VALUES, "\ud800", "0001-01-01T00:00+10:00"]:
            body = json.dumps({field.alias or name: value})
            headers = {"X-Admin-Token": service.admin_token}
            answer = service.http.request(route.method, path, content=body, headers=headers)
            assert answer.status_code < 500, (body, answer.text)


def test_logs_are_json_with_ids_and_without_content_or_secrets(service):
    env = service.create(env={"V": "private-1"})
    service.client.write_file(env, "/workspace/f", "private-2")
    service.client.execute_command(env, "echo $V $W >&2", env={"W": "private-4"})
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
