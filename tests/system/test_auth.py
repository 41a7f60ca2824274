import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway_client.contract.admin.routes import ROUTES
from gateway_client.contract.tools import TOOLS
from tests.harness.requests import SOUND_FIELDS, refusal

LIST = "/tools/list_environments"


@pytest.mark.parametrize("tool", TOOLS, ids=lambda tool: tool.name)
def test_no_tool_works_unsigned(service, tool):
    assert refusal(service.http.post(tool.path, json={}))[:2] == (401, "AuthenticationFailed")


@pytest.mark.parametrize(("seconds", "status"), [(-400, 401), (120, 401), (-200, 200), (10, 200)])
def test_the_time_window(service, seconds, status):
    auth = {"issued_at": int(time.time()) + seconds}
    assert service.post("list_environments", auth).status_code == status


def test_the_signature_covers_the_path_the_fields_and_the_user(service):
    body = service.signed("list_environments")
    as_other = body | {"auth_context": body["auth_context"] | {"user_id": "bob"}}
    for path, sent in [
        ("/tools/create_environment", body),
        (LIST, body | {"include_finished": True}),
        (LIST, as_other),
    ]:
        assert "signature" in refusal(service.http.post(path, json=sent))[2]
    # None of the forgeries used up the nonce.
    assert service.http.post(LIST, json=body).status_code == 200


def test_a_nonce_works_once_even_in_a_race_and_across_a_kill(service):
    body = service.signed("list_environments")
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda _: service.http.post(LIST, json=body).status_code, range(8))
    assert sorted(answers) == [200] + [401] * 7
    service.restart()
    assert "nonce" in refusal(service.http.post(LIST, json=body))[2]


def test_only_its_owner_can_use_or_see_an_environment(service):
    env = service.create()
    for tool, fields in SOUND_FIELDS.items():
        answer = service.post(tool, {"user_id": "bob"}, environment_id=env.environment_id, **fields)
        assert refusal(answer)[:2] == (403, "NotOwner"), tool
    assert service.client.list_environments(user_id="bob", thread_id="t1").environments == []
    assert service.client.list_dir(env).entries == []


def test_idempotency_keys_belong_to_a_user(service):
    ours, theirs = (service.create(user, idempotency_key="shared") for user in ("ada", "bob"))
    assert ours.environment_id != theirs.environment_id
    service.client.destroy_environment(theirs)


def test_objects_must_be_in_the_signed_scope(service):
    auth = {"object_scope": {"read": ["in/a"], "write_prefixes": ["jobs/1"]}}
    item = {"object_key": "in/b", "sha256": "0" * 64, "size_bytes": 1, "mount_path": "/workspace/b"}
    for fields in ({"input_objects": [item]}, {"artifact_prefix": "jobs/10/"}):
        answer = service.post("create_environment", auth, **fields)
        assert refusal(answer)[:2] == (403, "OutsideObjectScope")
    assert service.post("create_environment", auth, artifact_prefix="jobs/1/out").is_success


@pytest.mark.parametrize("route", [r for r in ROUTES if r.needs_token], ids=lambda r: r.path)
def test_admin_routes_need_the_admin_token(service, route):
    for token in (None, "", "é".encode(), service.secret):
        headers = {} if token is None else {"X-Admin-Token": token}
        assert refusal(service.http.request(route.method, route.path, headers=headers))[0] == 401


def test_added_inputs_must_be_in_that_calls_scope(service):
    item = {"object_key": "in/b", "sha256": "0" * 64, "size_bytes": 0, "mount_path": "/workspace/b"}
    fields = {"environment_id": service.create().environment_id, "input_objects": [item]}
    answer = service.post("add_inputs", {"object_scope": {"read": ["in/a"]}}, **fields)
    assert refusal(answer)[:2] == (403, "OutsideObjectScope")
