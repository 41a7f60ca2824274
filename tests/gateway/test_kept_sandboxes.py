"""A turn knows from its start that the processes which were kept for it are gone, and why."""

import contextlib
import json
from datetime import timedelta

import anyio
import pytest
import sqlalchemy as sa

from gateway_client import EnvironmentRef, State, errors, routes
from gateway_client.database import tables
from gateway_client.database.columns import utc_now
from gateway_client.deepagents import ContainerSandboxBackend
from gateway_client.gateway.turns.options import digest
from tests.harness.billing import rows
from tests.harness.daemon import Daemon
from tests.harness.forked import forked
from tests.harness.gateway import eventually, tree_of
from tests.harness.restores import records_of
from tests.harness.waiting import wait_for

KEEP = {"keep_seconds": 100, "max_runtime_seconds": 60}
on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])


async def leave_a_process(gateway, **options):
    async with gateway.turn("ada", "t1", **KEEP | options) as turn:
        await turn.execute("echo kept > f; sleep 901 &")
        environment = await turn.environment()
    assert turn.result.kept_until
    return environment


async def next_loss(gateway, **options):
    """The next turn must get the notice at its start and by its first command, and no later one."""
    async with gateway.turn("ada", "t1", **KEEP | options) as turn:
        loss, problems = turn.lost_processes, list(turn.result.problems)
        first, second = [await turn.execute("cat f; pgrep -x sleep") for _ in range(2)]
    assert (first.stdout, first.notices, second.notices) == ("kept\n", [loss.message], [])
    assert problems == ([] if loss.reason == "expired" else [loss.message])
    assert turn.is_resumed == (loss.reason == "restarted")
    async with gateway.turn("ada", "t1", **options) as turn:
        assert (turn.lost_processes, turn.is_resumed) == (None, True)
    assert turn.result.problems == []
    return loss


async def stopped(service, environment):
    async def has_stopped():
        return await anyio.to_thread.run_sync(service.state_of, environment) == State.STOPPED

    await eventually(has_stopped)


def kill_until_given_up(service, run):
    if service.state_of(run) != State.RUNNING:
        return True
    with contextlib.suppress(errors.Conflict, errors.ComputeUnavailable):
        service.client.list_dir(EnvironmentRef(run.environment_id, run.user_id, run.thread_id))
        service.kill_agent(run.environment_id)
    return False


def change(gateway, table, **values):
    gateway.database.run(sa.Connection.execute, sa.update(table).values(values))


async def test_other_options_replace_the_sandbox_with_notice(running):
    async with running() as gateway:
        old = await leave_a_process(gateway)
        loss = await next_loss(gateway, env={"NEW": "1"})
    assert (loss.reason, loss.environment_id) == ("options_changed", old.environment_id)


@pytest.mark.parametrize(
    ("kind", "reason", "is_settled"),
    [
        ("postgresql", "expired", True),
        ("sqlite", "expired", False),
        ("sqlite", "idle", True),
        ("sqlite", "destroyed", False),
        ("sqlite", "lost", False),
    ],
)
async def test_a_sandbox_that_stopped_between_turns_is_reported(
    running, service, kind, reason, is_settled
):
    async with running() as gateway:
        old = await leave_a_process(gateway, **{"keep_seconds": 1} if reason == "expired" else {})
        if reason == "idle":
            await gateway.compute.admin(routes.CLEANUP, older_than_seconds=0)
        elif reason == "destroyed":
            await gateway.compute.admin(routes.DESTROY, environment_id=old.environment_id)
        elif reason == "lost":
            wait_for(lambda: kill_until_given_up(service, old), "the daemon to give up", 60)
        await stopped(service, old)
        if is_settled:
            assert (await gateway.poll(), rows(gateway.database, tables.holds)) == (1, [])
        assert (await next_loss(gateway)).reason == reason


@on_sqlite
async def test_a_sandbox_that_was_restarted_is_reported_and_used(running, service, kind):
    async with running() as gateway:
        old = await leave_a_process(gateway)
        service.kill_agent(old.environment_id)
        assert (await next_loss(gateway)).reason == "restarted"
        [charge] = await gateway.billing.charges("ada")
    assert charge.environment_id == old.environment_id


@on_sqlite
async def test_a_turn_that_is_refused_leaves_the_notice_to_the_next(running, kind):
    async with running() as gateway:
        await leave_a_process(gateway)
        await gateway.billing.change_plan("ada", "starter")
        with pytest.raises(errors.ComputeQuotaExceeded):
            await gateway.turn("ada", "t1").__aenter__()
        await gateway.billing.change_plan("ada", "pro")
        async with gateway.turn("ada", "t1") as turn:
            ran = await ContainerSandboxBackend(turn.sandbox).aexecute("cat f")
    assert turn.lost_processes.reason == "plan_changed"
    assert ran.output == f"kept\n[{turn.lost_processes.message}]"


@on_sqlite
async def test_a_change_of_its_archive_by_another_turn_replaces_it(running, kind):
    async with running() as gateway:
        await gateway.billing.change_plan("ada", "pro")
        async with gateway.turn("ada", "t1", **KEEP) as kept:
            await kept.execute("echo kept > f; sleep 901 &")
            async with gateway.turn("ada", "t1", max_runtime_seconds=60) as beside:
                await beside.execute("ln -s f link")
        assert (await next_loss(gateway)).reason == "files_changed"
        resumed = []
        for _ in range(3):
            async with gateway.turn("ada", "t1", **KEEP) as turn:
                assert (await turn.execute("cat link")).stdout == "kept\n"
            resumed.append(turn.is_resumed)
    assert resumed == [False, True, True]


@on_sqlite
@pytest.mark.parametrize("seconds", [60, 200])
async def test_an_outage_on_entry_leaves_the_sandbox_kept_until_its_deadline(
    running, service, kind, monkeypatch, seconds
):
    async def unavailable(*_, **__):
        raise errors.ComputeUnavailable("injected")

    async with running() as gateway:
        old = await leave_a_process(gateway)
        granted = service.client.get_environment_status(old).max_runtime_seconds
        with monkeypatch.context() as patch:
            patch.setattr(gateway.compute, "sync_outputs", unavailable)
            with pytest.raises(errors.ComputeUnavailable):
                async with gateway.turn("ada", "t1", **KEEP | {"max_runtime_seconds": seconds}):
                    pass
        assert service.client.get_environment_status(old).max_runtime_seconds >= granted
        assert is_kept_when_idle(service, old)
        async with gateway.turn("ada", "t1", **KEEP) as turn:
            assert (turn.is_resumed, is_kept_when_idle(service, old)) == (True, False)


def is_kept_when_idle(service, environment):
    launch = records_of(service) / f"{environment.environment_id}.launch"
    return json.loads(launch.read_text().partition("\n")[2])["keep_when_idle"]


@on_sqlite
@pytest.mark.parametrize("keep_seconds", [0, 100])
async def test_a_sandbox_that_a_forked_child_made_ends_as_any_other(running, kind, keep_seconds):
    async with running() as gateway:
        async with gateway.turn("ada", "t1", **KEEP | {"keep_seconds": keep_seconds}) as turn:
            sandbox = turn.sandbox
            with forked(lambda: sandbox.client.execute_command(sandbox.get(), "echo 1 > f")):
                pass
        result = turn.result
        assert ([each.logical_path for each in result.files], result.problems) == (
            ["/workspace/f"],
            [],
        )
        assert (bool(result.kept_until), bool(result.charge)) == (
            keep_seconds > 0,
            not keep_seconds,
        )


def test_the_stored_digest_of_the_options_depends_on_the_secret():
    options = {"env": {"PIN": "1234"}}
    assert digest(options, "one") == digest(options, "one") != digest(options, "another")


@on_sqlite
async def test_the_death_of_the_turn_that_had_it_is_reported(running, kind):
    async with running() as gateway:
        await leave_a_process(gateway)
        change(gateway, tables.thread_leases, kept_until=None)
        change(gateway, tables.holds, lease_until=utc_now())
        assert (await next_loss(gateway)).reason == "interrupted"


@on_sqlite
async def test_no_turn_pays_cash_in_a_kept_sandbox_beside_a_new_months_minutes(running, kind):
    async with running() as gateway:
        await gateway.billing.top_up("ada", 1, idempotency_key="k")
        await gateway.billing.adjust("ada", minutes=-4, actor="a", reason="r", idempotency_key="k")
        await leave_a_process(gateway)
        change(gateway, tables.balances, compute_quota_period_end=utc_now())
        assert (await next_loss(gateway)).reason == "minutes_renewed"
        assert (await gateway.billing.account("ada")).cash_balance == 1


@on_sqlite
async def test_a_turn_whose_sandbox_cannot_be_kept_says_so(running, service, kind):
    async with running() as gateway:
        async with gateway.turn("ada", "t1", **KEEP) as turn:
            await turn.execute("true")
            service.client.admin(routes.DESTROY, environment_id=turn.sandbox.made.environment_id)
        [problem] = turn.result.problems
    assert (turn.result.kept_until, "not kept" in problem) == (None, True)


@on_sqlite
async def test_it_outlasts_the_idle_timeout_until_kept_until(running, minio, kind):
    with Daemon(settings=minio.settings() | {"cleanup.idle_timeout_seconds": 2}) as idling:
        async with running(**idling.client_variables) as gateway:
            await gateway.billing.change_plan("bob", "tiny")
            # Bob's balance covers no later deadline than the one that he has.
            for user, keep_seconds in (("ada", 100), ("bob", 10_000)):
                async with gateway.turn(user, "t1", keep_seconds=keep_seconds) as turn:
                    await turn.execute("sleep 901 &")
            seconds = turn.budget.effective_max_runtime_seconds
            await stopped(idling, idling.create())
            for user in ("ada", "bob"):
                async with gateway.turn(user, "t1", max_runtime_seconds=60) as last:
                    assert (await last.execute("pgrep -x sleep")).exit_code == 0
        query = {"environment_id": last.result.environment_id}
        [record] = idling.client.admin(routes.PENDING_USAGE, **query).records
    assert turn.result.kept_until <= record.usage_start_at + timedelta(seconds=seconds)


async def kept_turn(gateway, command):
    async with gateway.turn("ada", "t1", **KEEP) as turn:
        ran = await turn.execute(command)
    return ran.stdout, turn


@on_sqlite
async def test_an_upload_below_a_link_is_kept_under_its_own_name(running, kind):
    async with running() as gateway:
        await kept_turn(gateway, "mkdir d; ln -s d l")
        await gateway.storage.put_file("ada", "l/new", b"user", thread_id="t1")
        shown, turn = await kept_turn(gateway, "cat l/new")
        assert (shown, "in the way of an upload" in turn.lost_processes.message) == ("user", True)
        assert (await kept_turn(gateway, "cat l/new; ls d"))[0] == "user"
        [stored] = await gateway.storage.list_files("ada", "t1")
        assert stored.logical_path == "/workspace/l/new"


@on_sqlite
async def test_inputs_stay_when_their_folder_is_moved_and_linked(running, kind):
    async with running() as gateway:
        await gateway.storage.put_file("ada", "data/f", b"user", thread_id="t1")
        await kept_turn(gateway, "mv data first; ln -s first data")
        shown, turn = await kept_turn(gateway, "cat data/f")
        assert (shown, turn.is_resumed) == ("user", True)
        [stored] = await gateway.storage.list_files("ada", "t1")
        assert stored.logical_path == "/workspace/first/f"


@on_sqlite
async def test_a_folder_that_the_user_deletes_goes_and_one_that_code_empties_stays(running, kind):
    async with running() as gateway:
        await gateway.storage.put_file("ada", "emptied/f", b"user", thread_id="t1")
        await kept_turn(gateway, "rm emptied/f; mkdir -p up/gone/in; touch up/f up/gone/in/f")
        await gateway.storage.delete_folder("ada", "t1", folder="/workspace/up/gone")
        shown, turn = await kept_turn(gateway, "find * | sort")
        assert (shown.split(), turn.is_resumed) == (["emptied", "up", "up/f"], True)


@on_sqlite
async def test_a_rename_to_a_name_with_the_same_escaped_spelling_is_stored(running, kind):
    async with running() as gateway:
        for command in ("echo one > a%5Cb", r"mv a%5Cb 'a\b'", "printf %s *"):
            async with gateway.turn("ada", "t1") as turn:
                ran = await turn.execute(command)
        assert ran.stdout == r"a\b"


@on_sqlite
async def test_a_file_that_the_user_deletes_goes_from_a_read_only_folder(running, kind):
    async with running() as gateway:
        given = await gateway.storage.put_file("ada", "d/f", b"user", thread_id="t1")
        await kept_turn(gateway, "chmod 555 d")
        await gateway.storage.delete_file(given.file_id, "ada")
        shown, turn = await kept_turn(gateway, "ls d; stat -c %a d")
        assert (shown, turn.is_resumed) == ("555\n", True)
        assert await gateway.storage.list_files("ada", "t1") == []


@on_sqlite
@pytest.mark.parametrize(
    ("locking", "modes"),
    [("chmod 200 d/*", "755 200"), ("chmod 0 d/*", "755 0"), ("chmod 0 d/* d", "0 0")],
)
async def test_an_unreadable_file_that_the_user_deletes_goes_unless_it_was_edited(
    running, kind, locking, modes
):
    async with running() as gateway:
        put = gateway.storage.put_file
        for path in ("d/f", "d/edited"):
            await put("ada", path, b"old", thread_id="t1")
        await kept_turn(gateway, r"printf old > 'd/a\b'")
        await kept_turn(gateway, f"printf new > d/edited; {locking}")
        for each in await gateway.storage.list_files("ada", "t1"):
            await gateway.storage.delete_file(each.file_id, "ada")
        look = "stat -c %a d; chmod 755 d; stat -c %a d/*; chmod 644 d/*"
        shown, turn = await kept_turn(gateway, look)
        assert (shown.split(), turn.is_resumed) == (modes.split(), True)
        assert list((await tree_of(gateway.storage)).values()) == [b"new"]


@on_sqlite
async def test_a_conflict_copy_outlasts_a_sandbox_that_gets_the_users_version(running, kind):
    async with running() as gateway, gateway.turn("ada", "t1") as turn:
        await turn.execute("printf sandbox > f")
        await gateway.storage.put_file("ada", "f", b"user", thread_id="t1")
        await turn.sync()
        await turn.execute("printf user > f")
        await turn.sync()
        assert sorted((await tree_of(gateway.storage)).values()) == [b"sandbox", b"user"]


@on_sqlite
async def test_a_restored_older_version_is_the_users_own(running, kind):
    async with running() as gateway:
        storage = gateway.storage
        await kept_turn(gateway, "echo 1 | tee gone edited")
        edited, gone = await storage.list_files("ada", "t1")
        await kept_turn(gateway, "echo 2 | tee gone edited")
        async with gateway.turn("ada", "t1", **KEEP) as turn:
            await turn.execute("rm gone; echo 3 > edited")
            await storage.restore_file(edited.file_id, "ada")
        assert "changed elsewhere too" in turn.result.problems[0]
        await storage.restore_file(gone.file_id, "ada")
        shown, turn = await kept_turn(gateway, "cat gone edited *conflict*; echo 4 >> gone")
        assert (shown.split(), turn.is_resumed) == (["1", "1", "3"], True)
        async with gateway.turn("ada", "t1") as last:
            await last.execute("true")
        shown, turn = await kept_turn(gateway, "cat gone edited *conflict*")
        assert (shown.split(), turn.is_resumed) == (["1", "4", "1", "3"], False)


@on_sqlite
async def test_an_upload_that_is_restored_during_a_turn_is_not_replaced(running, kind):
    async with running() as gateway:
        storage = gateway.storage
        upload = await storage.put_file("ada", "f", b"upload\n", thread_id="t1")
        await kept_turn(gateway, "echo 1 > f")
        async with gateway.turn("ada", "t1", **KEEP) as turn:
            await turn.execute("echo 2 > f")
            await storage.restore_file(upload.file_id, "ada")
        assert "changed elsewhere too" in turn.result.problems[0]
        shown, turn = await kept_turn(gateway, "cat f *conflict*; rm *conflict*; echo 3 > f")
        assert (shown.split(), turn.is_resumed) == (["upload", "2"], True)
        assert await tree_of(gateway.storage) == {"/workspace/f": b"3\n"}


@on_sqlite
@pytest.mark.parametrize("then", ["true", "rm f"])
async def test_an_upload_that_is_restored_between_turns_can_be_edited(running, kind, then):
    async with running() as gateway:
        upload = await gateway.storage.put_file("ada", "f", b"upload\n", thread_id="t1")
        await kept_turn(gateway, "echo 1 > f")
        await kept_turn(gateway, then)
        await gateway.storage.restore_file(upload.file_id, "ada")
        _, turn = await kept_turn(gateway, "echo 2 >> f")
        assert (turn.is_resumed, turn.result.problems) == (True, [])
        assert await tree_of(gateway.storage) == {"/workspace/f": b"upload\n2\n"}


@on_sqlite
async def test_a_mode_that_another_thread_sets_reaches_a_kept_sandbox(running, kind):
    async with running() as gateway:
        await kept_turn(gateway, "echo 1 > /__global__/f")
        async with gateway.turn("ada", "t2") as other:
            await other.execute("chmod 700 /__global__/f")
        shown, turn = await kept_turn(gateway, "cd /__global__; stat -c %a f; echo 2 >> f")
        assert (shown, turn.is_resumed, turn.result.problems) == ("700\n", True, [])
        [stored] = await gateway.storage.list_files("ada")
        assert (stored.mode, stored.size_bytes) == (0o700, 4)


@on_sqlite
async def test_an_upload_of_a_results_own_bytes_causes_no_conflict(running, kind):
    async with running() as gateway:
        await kept_turn(gateway, "echo 1 > f")
        await gateway.storage.put_file("ada", "f", b"1\n", thread_id="t1")
        _, turn = await kept_turn(gateway, "echo 2 >> f")
        assert (turn.is_resumed, turn.result.problems) == (True, [])
        assert await tree_of(gateway.storage) == {"/workspace/f": b"1\n2\n"}


@on_sqlite
async def test_an_upload_of_the_same_bytes_leaves_a_job_its_open_file(running, kind):
    job = "(until [ -e /tmp/go ]; do sleep 0.05; done; echo 2; touch /tmp/done) >> log 2>&- &"
    async with running() as gateway:
        await kept_turn(gateway, f"echo 1 > log; {job}")
        await gateway.storage.put_file("ada", "log", b"1\n", thread_id="t1")
        _, turn = await kept_turn(gateway, "touch /tmp/go; until [ -e /tmp/done ]; do :; done")
        assert (turn.is_resumed, turn.result.problems) == (True, [])
        assert await tree_of(gateway.storage) == {"/workspace/log": b"1\n2\n"}


@on_sqlite
async def test_a_result_outside_the_turns_paths_stays_in_the_sandbox(running, kind):
    async with running() as gateway:
        await gateway.storage.put_file("ada", "g", b"1\n")
        for command in ("echo 1 > /__global__/g", "test -e /__global__/g"):
            async with gateway.turn("ada", "t1", paths=["/workspace"], **KEEP) as turn:
                assert (await turn.execute(command)).exit_code == 0
