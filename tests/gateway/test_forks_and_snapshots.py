"""A turn's forks, snapshots and rollbacks."""

from functools import partial

import pytest

from gateway_client import State, errors
from gateway_client.database import tables
from tests.harness.billing import rows
from tests.harness.gateway import tree_of

SHORT = {"max_runtime_seconds": 60}
on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])


def held_minutes(gateway):
    return sorted(row["minutes"] for row in rows(gateway.database, tables.holds))


async def names_of(storage, thread_id="t1"):
    tree = await tree_of(storage, thread_id)
    return {path.rpartition("/")[2]: content.decode() for path, content in tree.items()}


async def unavailable(*_, **__):
    raise errors.ComputeUnavailable("injected")


@pytest.mark.parametrize("kind", ["postgresql"])
async def test_forks_have_their_own_holds_and_only_an_adopted_one_counts(running, kind):
    async with running() as gateway:
        await gateway.storage.put_file("ada", "f", b"0", thread_id="t1")
        async with gateway.turn("ada", "t1", **SHORT) as turn:
            await turn.execute("git init -q; git add f")
            with pytest.raises(errors.ComputeQuotaExceeded, match="each of 5 forks"):
                await turn.fork(5)
            loser, winner = await turn.fork(2, max_runtime_seconds=600)
            assert held_minutes(gateway) == [1, 2, 2]
            await loser.execute("printf 1 > f; touch lost")
            await winner.execute("printf 2 > f; touch won; git add won")
            charge = await loser.end()
            assert (await loser.end(), held_minutes(gateway)) == (charge, [1, 2])
            assert await turn.adopt(winner) == []
            await winner.execute("touch late")
        assert (turn.result.problems, held_minutes(gateway)) == ([], [])
        assert [each.compute_minutes for each in turn.result.fork_charges] == [1, 1]
        assert (await gateway.billing.account("ada")).compute_minutes_remaining == 2
        assert await names_of(gateway.storage) == {"f": "2", "won": ""}
        assert (await gateway.snapshots.list("ada"), await gateway.poll()) == ([], 0)
        with pytest.raises(errors.EnvironmentNotRunning):
            await winner.execute("true")
        async with gateway.turn("ada", "t1") as turn:
            assert (await turn.execute("git ls-files")).stdout == "f\nwon\n"


@on_sqlite
async def test_no_failure_leaks_a_forks_hold_or_registers_its_files(
    running, service, kind, monkeypatch
):
    async def lose_the_answer(*arguments, **options):
        made.extend(await fork(*arguments, **options))
        raise errors.ComputeUnavailable("injected")

    async with running() as gateway:
        await gateway.billing.change_plan("ada", "pro")
        made, fork = [], gateway.compute.fork_environment
        with monkeypatch.context() as patch:
            async with gateway.turn("ada", "t1", **SHORT) as turn:
                with pytest.raises(errors.InvalidRequest, match="count"):
                    await turn.fork(0)
                with pytest.raises((errors.TooManyEnvironments, errors.CapacityExhausted)):
                    await turn.fork(20)
                assert held_minutes(gateway) == [1]
                patch.setattr(gateway.compute, "fork_environment", lose_the_answer)
                with pytest.raises(errors.ComputeUnavailable):
                    await turn.fork(2)
                assert held_minutes(gateway) == [1, 1, 1]
                for each in made:
                    service.client.execute_command(each, "touch f; ln -s f link")
                # As at its deadline, this stores its files.
                ended = service.client.destroy_environment(made[0])
                patch.setattr(gateway.compute, "destroy_environment", unavailable)
        assert sum("fork is not ended" in each for each in turn.result.problems) == 2
        assert len(await gateway.reconcile()) == 2
        assert (await gateway.poll(), held_minutes(gateway)) == (3, [])
        keys = [each.object_key for each in (*ended.artifacts, *ended.archives)]
        assert (len(keys), gateway.storage.contents.objects.sizes(keys)) == (2, {})
        assert rows(gateway.database, tables.files) == []


@on_sqlite
async def test_a_fork_that_no_turn_made_is_charged_and_leaves_the_hold(running, service, kind):
    async with running() as gateway, gateway.turn("ada", "t1", **SHORT) as turn:
        [child] = service.client.fork_environment(await turn.environment())
        service.client.execute_command(child, "true")
        service.client.destroy_environment(child)
        assert (await gateway.poll(), held_minutes(gateway)) == (1, [1])


@pytest.mark.parametrize(("kind", "keep_seconds"), [("postgresql", 0), ("sqlite", 60)])
async def test_a_rollback_undoes_the_threads_work_and_nobody_elses(running, kind, keep_seconds):
    async def put(name, content, thread_id="t1"):
        return await storage.put_file("ada", name, content.encode(), thread_id=thread_id)

    def next_turn(*threads):
        paths = ["/workspace", "/__global__", *(f"/threads/{each}" for each in threads)]
        return gateway.turn("ada", "t1", paths=paths, keep_seconds=keep_seconds, **SHORT)

    async with running() as gateway:
        storage = gateway.storage
        await gateway.billing.change_plan("ada", "pro")
        for name in ("old", "replaced", "removed"):
            await put(name, "0")
        await put("r", "t2", "t2")
        await put("r", "t3", "t3")
        async with next_turn("t2") as turn:
            await put("unseen", "user")
            await turn.execute("git init -q; printf 1 > old; printf 1 > made")
            snapshot = await turn.snapshot(name="good")
            await turn.execute("printf 2 | tee old made later; rm removed; git add old")
        for name in ("new", "edited", "moved", "replaced"):
            await put(name, "user")
        await put("global", "user", None)
        async with next_turn("t3") as turn:
            await turn.execute("printf 3 > edited; mv moved elsewhere")
            kept = await turn.roll_back(snapshot.snapshot_id)
            assert await turn.roll_back(snapshot.snapshot_id) == kept
            ran = await turn.execute("cat /threads/*/r edited; git ls-files; echo; ls | xargs")
        uploads = dict.fromkeys(["edited", "moved", "new", "replaced", "unseen"], "user")
        assert kept == ["/__global__/global", *(f"/workspace/{name}" for name in uploads)]
        expected = {"old": "1", "made": "1", "removed": "0"} | uploads
        assert ran.stdout == f"t3user\n{' '.join(sorted(expected))}\n"
        assert (await names_of(storage), turn.result.problems) == (expected, [])
        assert await names_of(storage, None) == {"global": "user"}
        async with gateway.turn("ada", "t1") as turn:
            assert (await turn.execute("git ls-files; ls | wc -l")).stdout == "8\n"
        assert (await names_of(storage), turn.result.problems) == (expected, [])


@on_sqlite
async def test_a_rollback_that_is_refused_or_interrupted_loses_no_upload(
    running, kind, monkeypatch
):
    async def lose_the_service(*arguments):
        await roll_back(*arguments)
        patch.setattr(gateway.compute, "add_inputs", unavailable)

    async with running() as gateway:
        await gateway.billing.change_plan("ada", "pro")
        roll_back = gateway.compute.roll_back_environment
        async with gateway.turn("ada", "t1") as turn:
            good, gone = [(await turn.snapshot()).snapshot_id for _ in range(2)]
            await gateway.compute.delete_snapshot(gone, user_id="ada")
            await gateway.storage.put_file("ada", "new", b"user", thread_id="t1")
            await turn.add_inputs()
            with pytest.raises(errors.SnapshotNotFound):
                await turn.roll_back(gone)
            assert (await turn.execute("cat new")).stdout == "user"
            with monkeypatch.context() as patch:
                patch.setattr(gateway.compute, "roll_back_environment", lose_the_service)
                with pytest.raises(errors.ComputeUnavailable):
                    await turn.roll_back(good)
        assert await names_of(gateway.storage) == {"new": "user"}

        async with gateway.turn("ada", "t2") as turn:
            await turn.execute("ln -s a /__global__/link")
            with pytest.raises(errors.SnapshotNotFound, match="this thread"):
                await turn.roll_back(good)
        async with gateway.turn("ada", "t1") as turn:
            with pytest.raises(errors.Conflict, match="leave out /__global__"):
                await turn.roll_back(good)
        async with gateway.turn("ada", "t1", paths=["/workspace"]) as turn:
            assert await turn.roll_back(good) == ["/workspace/new"]
        assert len(await gateway.storage.workspace_archives("ada", "t1", ["/__global__"])) == 1


@on_sqlite
async def test_a_rollback_keeps_uploads_that_came_in_unusual_ways(running, kind):
    async with running() as gateway:
        put = partial(gateway.storage.put_file, "ada", thread_id="t1")
        restored = await put("restored", b"first")
        await put("restored", b"second")
        async with gateway.turn("ada", "t1") as turn:
            snapshot = await turn.snapshot()
            await gateway.storage.restore_file(restored.file_id, "ada")
            await put("global", b"user", thread_id=None)
            await turn.add_inputs()
            await turn.execute("echo edit | tee restored in-the-way; mv /__global__/global .")
            for name in ("in-the-way", "beside-it"):
                await put(name, b"user")
            with pytest.raises(errors.FileExists):
                await turn.add_inputs()
            await turn.roll_back(snapshot.snapshot_id)
        expected = {"restored": "first", "in-the-way": "user", "beside-it": "user"}
        assert expected.items() <= (await names_of(gateway.storage)).items()
        assert await names_of(gateway.storage, None) == {"global": "user"}


@on_sqlite
async def test_a_rollback_moves_aside_what_is_in_the_way_of_later_uploads(running, kind):
    uploads = ("folder", "link", "file/inner", "fine/inner", "python", "via/inner")
    async with running() as gateway:
        async with gateway.turn("ada", "t1") as turn:
            await turn.execute("mkdir folder fine; echo old | tee a file folder/f; ln -s a link")
            await turn.execute("ln -s /usr/bin/python3 python; ln -s fine via")
            snapshot = await turn.snapshot()
            await turn.execute("rm -r folder file link python via; echo later > b")
        for name in uploads:
            await gateway.storage.put_file("ada", name, b"user", thread_id="t1")
        async with gateway.turn("ada", "t1") as turn:
            assert len(await turn.roll_back(snapshot.snapshot_id)) == 6
            aside = await turn.execute("cd conflict*; cat file folder/f; readlink link")
            assert aside.stdout == "old\nold\na\n"
        assert len(turn.result.problems) == 5
        async with gateway.turn("ada", "t1") as turn:
            left = await turn.execute(
                f"cat {' '.join(uploads)} a conflict*/file conflict*/*/f; ls b"
            )
        assert left.stdout == "user" * 6 + "old\n" * 3


@on_sqlite
async def test_snapshots_count_as_storage_until_they_or_their_thread_go(
    running, service, kind, monkeypatch
):
    async with running() as gateway:
        storage, snapshots = gateway.storage, gateway.snapshots
        async with gateway.turn("ada", "t1", keep_seconds=100, pause="always") as turn:
            await turn.execute("printf 12345 > f")
            first, second = [await turn.snapshot(name=name) for name in "ab"]
            with pytest.raises(errors.ScopeBusy):
                await gateway.delete_thread("ada", "t1")
        assert await snapshots.list("ada", "t1") == [second, first]
        assert (await snapshots.list("ada", "t2"), await snapshots.list("bob")) == ([], [])
        assert await storage.used_bytes("ada") == 5 + first.size_bytes + second.size_bytes
        with pytest.raises(errors.SnapshotNotFound):
            await snapshots.delete("bob", first.snapshot_id)
        await snapshots.delete("ada", first.snapshot_id)
        assert await storage.used_bytes("ada") == 5 + second.size_bytes
        with monkeypatch.context() as patch:
            patch.setattr(gateway.compute, "list_snapshots", unavailable)
            assert await storage.used_bytes("ada") == 5 + second.size_bytes

        await gateway.delete_thread("ada", "t1")
        assert (await storage.used_bytes("ada"), held_minutes(gateway)) == (0, [])
        assert service.state_of(turn.sandbox.made) == State.STOPPED
        assert len(await gateway.billing.charges("ada")) == 1
