"""Bearer tokens: their list, their revocation, their spending limit and their files."""

import base64
import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from typer.testing import CliRunner

from daemon.cli import app
from gateway_client import State, errors, routes
from gateway_client.contract import tokens
from supervisor.store import history
from supervisor.store import tokens as stored_tokens
from supervisor.store.database import open_database
from tests.harness.daemon import Daemon
from tests.harness.installs import run
from tests.harness.mcp import call, over_http, refusal
from tests.harness.restores import back_up, records_of, restore


@pytest.fixture(scope="module")
def service():
    with Daemon(settings={"auth.token_minutes": 2, "warm_pools.enabled": False}) as daemon:
        yield daemon
        daemon.assert_no_traceback()


def mint(service, user_id, thread_id="t", **terms):
    return service.client.mcp_token(user_id=user_id, thread_id=thread_id, **terms)


def is_accepted(service, token):
    """A GET is refused either way, and starts nothing."""
    status = service.http.get("/mcp", headers={"Authorization": f"Bearer {token}"}).status_code
    return {405: True, 401: False}[status]


async def test_a_token_that_names_no_limit_has_one_that_outlasts_a_kill(service):
    token, runtimes = mint(service, "ada"), []
    for _ in range(2):
        async with over_http(service, token) as client:
            await call(client, "execute_command", command="true")
            [running] = service.client.list_environments(user_id="ada", thread_id="t").environments
            runtimes.append(running.max_runtime_seconds)
            await call(client, "destroy_environment")
        service.restart()
    assert runtimes == [120, 60]
    async with over_http(service, token) as client:
        assert "SpendingLimitReached" in await refusal(client, "execute_command", command="true")
        assert (await call(client, "destroy_environment"))["state"] == State.STOPPED
    [listed] = service.client.list_tokens(user_id="ada").tokens
    assert (listed.max_minutes, listed.spent_minutes, listed.held_minutes) == (2, 2, 0)


def test_concurrent_creates_share_a_tokens_limit(service):
    client = service.client
    token_id = client.register_token(mint(service, "bob", max_minutes=5)).token_id

    def create(user_id):
        auth = {"user_id": user_id, "token_id": token_id}
        return service.post("create_environment", auth, max_runtime_seconds=120).json()

    assert create("eve")["code"] == "NotOwner"
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(create, ["bob"] * 6))
    outcomes = sorted(str(each.get("max_runtime_seconds") or each["code"]) for each in answers)
    assert outcomes == ["120", "120", "60", *["SpendingLimitReached"] * 3]
    assert client.list_tokens(user_id="bob").tokens[0].held_minutes == 5
    assert len(client.revoke_tokens(token_id=token_id).stopped_environment_ids) == 3
    assert create("bob")["code"] == "Forbidden"


async def test_revoking_stops_the_sandbox_keeps_its_results_and_keeps_its_successor(service):
    leaked, successor = mint(service, "cy"), mint(service, "cy")
    async with over_http(service, leaked) as client:
        ran = await call(client, "execute_command", command="echo kept > f; sleep 900 &")
    [listed] = service.client.list_tokens(user_id="cy").tokens
    revoked = service.client.revoke_tokens(token_id=listed.token_id)
    assert revoked.stopped_environment_ids == [ran["environment_id"]]
    assert not is_accepted(service, leaked)

    async with over_http(service, successor) as client:
        assert (await call(client, "read_file", path="/workspace/f"))["content"] == "kept\n"
    assert service.client.revoke_tokens(token=leaked).stopped_environment_ids == []
    listed = service.client.list_tokens(user_id="cy", include_ended=True).tokens
    assert [each.status for each in listed] == ["active", "revoked"]
    assert leaked not in service.client.admin(routes.AUDIT_LOG).model_dump_json()
    assert leaked not in service.log_text()


def test_tokens_that_were_never_used_can_be_revoked(service):
    client = service.client
    one, in_thread, elsewhere = (mint(service, "di", thread) for thread in "abc")
    without_id = tokens.Grant(user_id="di", thread_id="d", expires_at=int(time.time()) + 600)
    earlier_format = tokens.mint(service.secret, without_id)
    client.revoke_tokens(token=one)
    client.revoke_tokens(user_id="di", thread_id="b")
    given = (one, in_thread, elsewhere, earlier_format, mint(service, "di", "b"))
    assert [is_accepted(service, each) for each in given] == [False, False, True, True, True]
    unused = mint(service, "di")
    client.revoke_tokens(user_id="di")
    assert not any(is_accepted(service, each) for each in (*given, unused))
    assert is_accepted(service, mint(service, "di"))

    with pytest.raises(errors.NotFound, match="token_id"):
        client.revoke_tokens(token_id="tok_mistyped")
    with pytest.raises(errors.InvalidRequest, match="secret"):
        client.revoke_tokens(token=f"{one}x")
    with pytest.raises(errors.InvalidRequest, match="one of"):
        client.revoke_tokens()


def test_restoring_a_backup_brings_back_no_revoked_token(service):
    client, database = service.client, service.folder / "data/exec_service.db"
    known, kept = mint(service, "fay"), mint(service, "fay")
    assert is_accepted(service, known)
    backup = client.admin(routes.BACKUP).path
    newer, of_user = mint(service, "fay"), mint(service, "gus")
    for which in ({"token": known}, {"token": newer}, {"user_id": "gus"}):
        client.revoke_tokens(**which)
    service.stop()
    for suffix in ("-wal", "-shm"):
        database.with_name(database.name + suffix).unlink(missing_ok=True)
    shutil.copyfile(backup, database)
    service.start()
    accepted = [is_accepted(service, each) for each in (known, newer, of_user, kept)]
    assert accepted == [False, False, False, True]


def test_the_commands_list_a_token_before_its_first_use_and_revoke_it(service):
    def command(*arguments):
        variables = os.environ | service.client_variables
        return run(service.account.program, *arguments, env=variables).strip()

    token = command("token", "--user=hal", "--max-minutes=7")
    header, row = command("admin", "tokens", "--user-id=hal").splitlines()
    listed = dict(zip(header.split(), row.split(), strict=True))
    assert (listed["status"], listed["max_minutes"]) == ("active", "7")
    answer = command("admin", "revoke-tokens", "--token-id", listed["token_id"], "--json")
    assert json.loads(answer)["token_ids"] == [listed["token_id"]]
    assert not is_accepted(service, token)


def test_an_e2b_key_is_for_the_thread_e2b_unless_another_is_named(service):
    for options in ([], ["--thread=mcp"]):
        arguments = ["token", "--user=ivy", "--e2b", *options]
        assert CliRunner().invoke(app, arguments, env=service.client_variables).exit_code == 0
    listed = service.client.list_tokens(user_id="ivy").tokens
    assert [each.thread_id for each in listed] == ["mcp", "e2b"]


def test_the_list_has_pages(service):
    client = service.client
    ids = [client.register_token(mint(service, "ida")).token_id for _ in range(3)]
    first = client.list_tokens(user_id="ida", limit=2)
    last = client.list_tokens(user_id="ida", limit=2, before_id=first.next_before_id)
    assert [each.token_id for each in (*first.tokens, *last.tokens)] == ids[::-1]
    assert last.next_before_id is None


async def test_each_sandbox_starts_with_the_files_of_the_one_before(service):
    async def in_new_sandbox(command):
        ran = await call(client, "execute_command", command=command)
        return ran, await call(client, "destroy_environment")

    async with over_http(service, mint(service, "jo", max_minutes=9)) as client:
        await in_new_sandbox("for name in a b c; do echo 1 > $name; done")
        await in_new_sandbox("echo 2 >> a; rm b")
        ran, ended = await in_new_sandbox(
            "grep . *; for f in d e f; do echo 1 > $f; done; mkdir .git"
        )
        assert ran["stdout"] == "a:1\na:2\nc:1\n"

        stored = (*ended["artifacts"], *ended["archives"])
        d, e, f, archive = (service.folder / "data/objects" / each["object_key"] for each in stored)
        for gone in (d, e, archive):
            gone.unlink()
        f.write_text("2\n")
        ran, _ = await in_new_sandbox("ls -A; touch g")
        assert ran["stdout"] == "a\nc\n"
        for named in ("/workspace/d", "/workspace/e", "/workspace/f", ".git, in /workspace"):
            assert named in ran["new_environment"]
        ran, _ = await in_new_sandbox("ls")
        assert (ran["stdout"], "gone" in ran["new_environment"]) == ("a\nc\ng\n", False)


async def run_and_settle(service, token, command):
    async with over_http(service, token) as client:
        ran = await call(client, "execute_command", command=command)
        await call(client, "destroy_environment")
    pending = service.client.list_pending_usage().records
    service.client.mark_usage_settled(usage_ids=[each.id for each in pending])
    return ran["stdout"]


async def test_a_restore_leaves_a_token_its_latest_files_and_its_spent_minutes(service):
    token = mint(service, "nia", max_minutes=9)
    await run_and_settle(service, token, "echo 1 > f")
    backup = back_up(service)
    os.utime(records_of(service) / "backed-up", (0, 0))
    await run_and_settle(service, token, "echo 2 > f; echo 1 > g")
    restore(service, backup)
    assert await run_and_settle(service, token, "grep . *") == "f:2\ng:1\n"
    assert service.client.list_tokens(user_id="nia").tokens[0].spent_minutes == 3


async def test_a_tokens_files_outlast_the_pruning_of_the_sandboxes_that_made_them(service):
    token = mint(service, "oli", max_minutes=9)
    await run_and_settle(service, token, "echo 1 > f")
    cutoff = datetime.now(UTC)
    await run_and_settle(service, token, "echo 1 > g")
    service.stop()
    async with open_database(service.folder / "data/exec_service.db") as database:
        for prune in (stored_tokens.prune, history.prune_environments):
            await database.write(prune, cutoff, 1000)
    service.start()
    assert len(service.client.list_all_environments(user_id="oli").environments) == 1
    assert await run_and_settle(service, token, "ls") == "f\ng\n"


async def test_the_next_sandbox_has_links_modes_and_hidden_state_too(service):
    make = "mkdir .git out; echo 1 > .git/HEAD; echo 'cat link' > run; chmod +x run"
    steps = [(f"{make}; ln -s .git/HEAD link", []), ("mkdir out/empty", ["/workspace/out"])]
    async with over_http(service, mint(service, "max", max_minutes=9)) as client:
        for command, output_paths in steps:
            await call(client, "execute_command", command=command)
            await call(client, "destroy_environment", output_paths=output_paths)
        ran = await call(client, "execute_command", command="./run")
    assert (ran["stdout"], "in /workspace/out" in ran["new_environment"]) == ("1\n", True)


async def test_a_token_works_in_its_users_workdir_and_no_others(service):
    workdir = service.client.create_workdir(user_id="kim")
    service.client.upload_workdir_file(workdir, "/workspace/in", b"live")
    async with over_http(service, mint(service, "kim", workdir_id=workdir.workdir_id)) as client:
        await call(client, "execute_command", command="cp in out")
    assert service.client.download_workdir_file(workdir, "/workspace/out") == b"live"
    async with over_http(service, mint(service, "eve", workdir_id=workdir.workdir_id)) as client:
        assert "NotOwner" in await refusal(client, "list_commands")


async def test_upload_file_needs_no_hash_and_a_refused_call_starts_no_sandbox(service):
    upload = {"remote_path": "/workspace/f", "content_base64": base64.b64encode(b"\xff").decode()}
    async with over_http(service, mint(service, "lu")) as client:
        [offered] = [t for t in (await client.list_tools()).tools if t.name == "upload_file"]
        assert offered.input_schema["properties"].keys() == {*upload, "user"}
        assert "not base64" in await refusal(client, "upload_file", content_base64="é")
        assert "PayloadTooLarge" in await refusal(client, "execute_command", command="x" * 70_000)
        assert service.client.list_all_environments(user_id="lu").environments == []

        assert (await call(client, "upload_file", **upload))["size"] == 1
        assert "Checksum" in await refusal(client, "upload_file", sha256="0" * 64, **upload)
