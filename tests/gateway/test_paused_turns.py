"""A kept environment waits paused. On bubblewrap that takes `pause="always"`.

The frozen case is in `test_deep_agent`, which has Podman.
"""

from datetime import timedelta

import anyio
import pytest
import sqlalchemy as sa

from gateway_client import State, errors, routes
from gateway_client.database import tables
from gateway_client.database.columns import utc_now
from gateway_client.deepagents import ContainerSandboxBackend
from tests.harness.billing import rows
from tests.harness.daemon import Daemon
from tests.harness.gateway import eventually, tree_of

PAUSE = {"keep_seconds": 86_400, "pause": "always"}
on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])


@pytest.fixture(scope="module")
def shared_daemon(minio):
    limits = {"local.max_envs_per_user": 1, "snapshots.max_per_user": 2}
    with Daemon("process", minio.settings() | limits | {"snapshots.max_expiry_seconds": 3600}) as d:
        yield d


async def paused_turn(gateway, command="echo kept > f; echo tmp > /tmp/t", **options):
    async with gateway.turn("ada", "t1", **PAUSE | options) as turn:
        await turn.execute(command)
    assert (turn.result.is_paused, turn.result.problems) == (True, [])
    return turn.sandbox.made


def held_minutes(gateway):
    return [row["minutes"] for row in rows(gateway.database, tables.holds)]


def change(gateway, table, **values):
    gateway.database.run(sa.Connection.execute, sa.update(table).values(values))


async def unavailable(*_, **__):
    raise errors.ComputeUnavailable("injected")


async def assert_waits_paused(gateway, service, environment):
    assert (service.state_of(environment), held_minutes(gateway)) == (State.PAUSED, [1])
    async with gateway.turn("ada", "t1") as turn:
        assert (turn.is_resumed, (await turn.execute("cat /tmp/t")).stdout) == (True, "tmp\n")
    assert (turn.lost_processes.reason, held_minutes(gateway)) == ("moved_to_disk", [])


async def test_a_paused_environment_holds_only_what_it_has_used(running, service):
    async with running() as gateway, running() as other:
        async with gateway.turn("ada", "t1", **PAUSE) as first:
            await first.execute("git init -q; echo 1 > f; touch /tmp/t; sleep 901 &")
        status = service.client.get_environment_status(first.sandbox.made)
        assert utc_now() < first.result.kept_until <= status.pause_expires_at
        assert (held_minutes(gateway), status.max_runtime_seconds <= 60) == ([1], True)
        change(gateway, tables.holds, lease_until=utc_now())
        assert (await other.reconcile(), await other.poll()) == ([], 0)

        async with other.turn("ada", "t2"):
            with pytest.raises(errors.ComputeQuotaExceeded, match="held"):
                await gateway.turn("ada", "t1").__aenter__()
        await gateway.storage.put_file("ada", "upload", b"2\n", thread_id="t1")
        async with other.turn("ada", "t1") as turn:
            assert (turn.is_resumed, held_minutes(gateway)) == (True, [5])
            ran = await turn.execute("cat f upload /tmp/t; git status -s; pgrep -x sleep")
        assert (ran.stdout, ran.notices) == (
            "1\n2\n?? f\n?? upload\n",
            [turn.lost_processes.message],
        )
        assert (turn.lost_processes.reason, turn.result.problems) == ("moved_to_disk", [])
        [charge] = await gateway.billing.charges("ada")
        assert (charge.compute_minutes, held_minutes(gateway)) == (1, [])


@on_sqlite
@pytest.mark.parametrize("reason", ["expired", "destroyed", "interrupted"])
async def test_one_that_ends_while_paused_is_charged_once(running, service, kind, reason):
    async with running() as gateway:
        old = await paused_turn(gateway, **{"keep_seconds": 1} if reason == "expired" else {})
        if reason == "destroyed":
            await gateway.compute.admin(routes.DESTROY, environment_id=old.environment_id)
        elif reason == "interrupted":
            # As if its process had died between the pause and its record, or before a resume.
            change(gateway, tables.thread_leases, kept_until=None)
            change(gateway, tables.holds, lease_until=utc_now())
            assert await gateway.reconcile() == [old.environment_id]
        await eventually(gateway.poll)
        async with gateway.turn("ada", "t1") as turn:
            assert (turn.lost_processes.reason, turn.is_resumed) == (reason, False)
        assert await tree_of(gateway.storage) == {"/workspace/f": b"kept\n"}
        assert (len(await gateway.billing.charges("ada")), held_minutes(gateway)) == (1, [])


@on_sqlite
async def test_a_refused_pause_ends_it_and_bills_no_wait(running, service, kind):
    async with running() as gateway:
        async with gateway.turn("ada", "t1", **PAUSE) as turn:
            await turn.execute("echo kept > f")
            for _ in range(2):
                await turn.snapshot()
        [problem] = turn.result.problems
        assert ("not kept" in problem, "limit" in problem) == (True, True)
        assert (turn.result.kept_until, turn.result.charge.compute_minutes) == (None, 1)
        assert await tree_of(gateway.storage) == {"/workspace/f": b"kept\n"}
        async with gateway.turn("ada", "t1") as turn:
            assert turn.lost_processes.reason == "not_paused"
        with pytest.raises(errors.InvalidRequest, match="pause: must be"):
            await gateway.turn("ada", "t1", pause=True).__aenter__()


@on_sqlite
async def test_a_turn_that_finds_no_room_or_is_cancelled_leaves_it_paused(running, service, kind):
    async def is_waiting():
        return (await gateway.compute.admin(routes.STATS)).waiting

    async with running() as gateway:
        old, holder = await paused_turn(gateway), service.create("ada", thread_id="t9")
        with pytest.raises(errors.TooManyEnvironments):
            await gateway.turn("ada", "t1", wait_seconds=0).__aenter__()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(gateway.turn("ada", "t1").__aenter__)
            await eventually(is_waiting)
            tasks.cancel_scope.cancel()
        service.client.destroy_environment(holder)
        await assert_waits_paused(gateway, service, old)


@on_sqlite
async def test_one_that_an_outage_left_running_is_paused_again(running, service, kind, monkeypatch):
    async with running() as gateway:
        old = await paused_turn(gateway)
        with monkeypatch.context() as patch:
            for method in ("execute_command", "pause_environment"):
                patch.setattr(gateway.compute, method, unavailable)
            with pytest.raises(errors.ComputeUnavailable):
                await gateway.turn("ada", "t1").__aenter__()
        assert (service.state_of(old), held_minutes(gateway)) == (State.RUNNING, [5])
        assert await gateway.reconcile() == []
        await assert_waits_paused(gateway, service, old)


@on_sqlite
async def test_the_archive_that_it_began_with_outlasts_a_long_pause(running, kind):
    async with running() as gateway:
        await paused_turn(gateway, "ln -s a /__global__/old")
        await gateway.storage.delete_folder("ada", folder="/__global__")
        change(gateway, tables.files, updated_at=utc_now() - timedelta(days=3))
        assert await gateway.storage.clean_up() == 0
        async with gateway.turn("ada", "t1") as turn:
            assert (await turn.execute("ls /__global__")).stdout == ""
        assert await gateway.storage.clean_up() == 1


@on_sqlite
async def test_on_a_workdir_it_pauses_and_refuses_the_rest(running, kind):
    async with running() as gateway:
        await paused_turn(gateway, live=True)
        async with gateway.turn("ada", "t1") as turn:
            ran = await ContainerSandboxBackend(turn.sandbox).aexecute("cat f /tmp/t")
            for refused in (turn.fork, turn.snapshot, lambda: turn.roll_back("snap_1")):
                with pytest.raises(errors.WrongFileMode, match="has a workdir"):
                    await refused()
        assert ran.output == f"kept\ntmp\n[{turn.lost_processes.message}]"


@on_sqlite
async def test_a_turn_syncs_at_its_start_only_if_the_stored_files_have_changed(
    running, kind, monkeypatch
):
    async with running() as gateway:
        storage, sync, syncs = gateway.storage, gateway.compute.sync_outputs, []

        async def counted(*arguments, **options):
            syncs.append(arguments)
            return await sync(*arguments, **options)

        async def begin_and_run(command):
            syncs.clear()
            async with gateway.turn("ada", "t1", **PAUSE) as turn:
                assert turn.is_resumed
                return len(syncs), (await turn.execute(command)).stdout

        monkeypatch.setattr(gateway.compute, "sync_outputs", counted)
        upload = await storage.put_file("ada", "f", b"1\n", thread_id="t1")
        await paused_turn(gateway, "git init -q; echo a > g")
        assert await begin_and_run("rm g; cat f") == (0, "1\n")
        assert await begin_and_run("ls") == (0, "f\n")
        newer = await storage.put_file("ada", "f", b"2\n", thread_id="t1")
        assert await begin_and_run("cat f") == (1, "2\n")
        await storage.restore_file(upload.file_id, "ada")
        assert await begin_and_run("cat f") == (1, "1\n")

        # This turn copies the newer version in, and then fails to begin.
        await storage.restore_file(newer.file_id, "ada")
        with monkeypatch.context() as patch, pytest.raises(errors.ComputeUnavailable):
            patch.setattr(gateway.compute, "execute_command", unavailable)
            await begin_and_run("true")
        await storage.restore_file(upload.file_id, "ada")
        assert await begin_and_run("cat f") == (1, "1\n")

        await storage.delete_folder("ada", folder=".git", thread_id="t1")
        async with gateway.turn("ada", "t1") as last:
            assert (last.is_resumed, (await last.execute("ls -A")).stdout) == (False, "f\n")


@on_sqlite
async def test_a_file_written_just_before_the_pause_is_stored_by_the_next_turn(
    running, kind, monkeypatch
):
    async with running() as gateway:
        pause = gateway.compute.pause_environment

        async def write_and_pause(environment, **options):
            await gateway.compute.write_file(environment, "/workspace/late", "late")
            return await pause(environment, **options)

        with monkeypatch.context() as patch:
            patch.setattr(gateway.compute, "pause_environment", write_and_pause)
            await paused_turn(gateway, "true")
        assert await tree_of(gateway.storage) == {}
        await paused_turn(gateway, "true")
        assert await tree_of(gateway.storage) == {"/workspace/late": b"late"}
