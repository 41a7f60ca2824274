"""Turns on a workdir, and environments that are kept from one turn to the next."""

import anyio
import pytest

from gateway_client import State, errors
from gateway_client.database import tables
from gateway_client.deepagents import ContainerSandboxBackend
from tests.harness.billing import rows
from tests.harness.gateway import eventually, tree_of


async def test_a_live_thread_has_one_set_of_files_for_agents_children_and_the_viewer(running):
    async with running(STORAGE_BACKEND="local") as gateway:
        compute = gateway.compute
        async with gateway.turn("ada", "t1", live=True, max_runtime_seconds=60) as turn:
            workdir, agent = turn.workdir, ContainerSandboxBackend(turn.sandbox)
            await compute.upload_workdir_file(workdir, "/workspace/in", b"given")
            async with turn.child() as child:
                await child.execute("cat in > /tmp/shared; sleep 901 &")
            helper = agent.child()
            assert (await helper.awrite("/report.md", "early")).error is None
            await helper.aexecute("sleep 902 &")
            assert await helper.adestroy() is None
            assert (await agent.aexecute("cat /tmp/shared; pgrep sleep")).output == "given"
            assert await compute.download_workdir_file(workdir, "/workspace/report.md") == b"early"
            with pytest.raises(errors.ScopeBusy):
                await gateway.turn("ada", "t1").__aenter__()
            with pytest.raises(errors.WorkdirInUse):
                await gateway.workdirs.delete(workdir)
        result = turn.result
        assert (result.charge.compute_minutes, result.files, result.problems) == (1, [], [])

        await gateway.workdirs.open("ada", "t2", workdir_id=workdir.workdir_id)
        async with gateway.turn("ada", "t2") as turn:
            assert (await turn.execute("ls . /tmp | xargs")).stdout == ".: in report.md /tmp:\n"
        with pytest.raises(errors.WrongFileMode):
            await gateway.storage.put_file("ada", "f", b"", thread_id="t1")
        with pytest.raises(errors.WrongFileMode):
            await gateway.degraded_turn("ada", "t1").__aenter__()
        with pytest.raises(errors.NotOwner):
            await gateway.workdirs.open("bob", "t3", workdir_id=workdir.workdir_id)
        await gateway.workdirs.delete(workdir)
        assert await gateway.workdirs.find("ada", "t2") is None


async def test_a_kept_environment_serves_the_next_turn_of_any_process(running, service):
    async with running() as first, running() as second:
        storage, keep = first.storage, {"keep_seconds": 100, "max_runtime_seconds": 60}
        given = {
            name: await storage.put_file("ada", name, b"0", thread_id="t1")
            for name in ("edited", "replaced", "removed", "withdrawn", "same")
        }
        async with first.turn("ada", "t1", **keep) as turn:
            await turn.execute("echo -n 1 > edited; rm removed; touch ~/package made; sleep 901 &")
            async with turn.child() as child:
                await child.execute("sleep 902 &")
            stray = await turn.environment()
        result = turn.result
        assert (result.charge, result.problems, bool(result.kept_until)) == (None, [], True)
        assert [each.logical_path for each in result.files] == [
            "/workspace/edited",
            "/workspace/made",
        ]
        assert "/workspace/removed" not in await tree_of(storage)
        with pytest.raises(errors.RunEnded):
            await first.compute.execute_command(stray, "true")
        status = await first.compute.get_environment_status(stray)
        assert 100 < status.max_runtime_seconds <= status.runtime_seconds + 101
        [hold] = rows(first.database, tables.holds)
        assert hold["minutes"] * 60 >= status.max_runtime_seconds

        lapse = tables.holds.update().values(lease_until=status.created_at)
        first.database.run(lambda connection: connection.execute(lapse))
        assert await second.reconcile() == []
        await storage.put_file("ada", "replaced", b"2", thread_id="t1")
        await storage.put_file("ada", "new", b"2", thread_id="t1")
        for record in (given["withdrawn"], result.files[1]):
            await storage.delete_file(record.file_id, "ada")
        async with second.turn("ada", "t1", **keep | {"max_runtime_seconds": 200}) as turn:
            seen = await turn.execute("grep -s '' * | xargs; ls ~; pgrep -ax sleep | cut -d' ' -f3")
            assert seen.stdout == "edited:1 new:2 replaced:2 same:0\npackage\n901\n"
            await turn.execute("echo -n 0 > removed; echo -n 3 > replaced; test ! -e made")
            assert rows(first.database, tables.holds)[0]["minutes"] >= 4
            with pytest.raises(errors.ScopeBusy):
                await first.turn("ada", "t1", **keep).__aenter__()
        assert [each.logical_path[11:] for each in turn.result.files] == ["removed", "replaced"]

        async with first.turn("ada", "t1") as turn:
            pass
        assert turn.result.environment_id == stray.environment_id
        assert (turn.result.files, turn.result.problems) == ([], [])
        assert await first.billing.charges("ada") != [] == rows(first.database, tables.holds)
        assert {path[11:]: text for path, text in (await tree_of(storage)).items()} == {
            "edited": b"1",
            "new": b"2",
            "removed": b"0",
            "replaced": b"3",
            "same": b"0",
        }


async def test_a_kept_environment_ends_on_time_or_when_it_no_longer_fits(running, service):
    async with running() as gateway:
        async with gateway.turn("ada", "t1", keep_seconds=100) as first:
            await first.execute("echo kept > f")
        async with gateway.turn("ada", "t1", keep_seconds=1, env={"NEW": "recipe"}) as second:
            ran = await second.execute("cat f; echo $NEW; (sleep 900; touch never) &")
            environment = await second.environment()
        assert ran.stdout == "kept\nrecipe\n"

        async def has_stopped():
            return await anyio.to_thread.run_sync(service.state_of, environment) == State.STOPPED

        await eventually(has_stopped)
        async with gateway.turn("ada", "t1", keep_seconds=100) as unused:
            pass
        charged = {each.environment_id for each in await gateway.billing.charges("ada")}
        assert charged == {first.result.environment_id, environment.environment_id}
        assert (unused.result.kept_until, rows(gateway.database, tables.holds)) == (None, [])


@pytest.mark.parametrize("kind", ["sqlite"])
async def test_no_change_of_either_side_is_undone_between_kept_turns(running, kind):
    async with running() as gateway:
        storage, used = gateway.storage, []

        async def turn(command, meanwhile=None):
            async with gateway.turn("ada", "t1", keep_seconds=60, max_runtime_seconds=60) as turn:
                if meanwhile:
                    await meanwhile
                seen = (await turn.execute(f"find . -type f | wc -l; {command}")).stdout
            used.append(turn.result.environment_id)
            stored = await tree_of(storage)
            return int(seen), {
                path[11:].split()[0] + "~" * (" " in path): stored[path] for path in stored
            }

        def put(name, content):
            return storage.put_file("ada", name, content, thread_id="t1")

        async def delete(name):
            [record] = [
                e for e in await storage.list_files("ada", "t1") if e.logical_path[11:] == name
            ]
            await storage.delete_file(record.file_id, "ada")

        await turn("printf 1 > f; printf 1 > g")
        await delete("f")
        await put("g", b"user")
        assert await turn("printf 1 > f; printf 1 > g") == (1, {"f": b"1", "g": b"1"})
        await put("g", b"user")
        assert await turn("true", delete("g")) == (2, {"f": b"1"})

        assert await turn("printf 2 > f", put("f", b"user")) == (1, {"f": b"user", "f~": b"2"})
        assert await turn("printf 3 > f") == (2, {"f": b"3", "f~": b"2"})
        assert await turn("printf 4 > f") == (2, {"f": b"4", "f~": b"2"})
        assert await turn("rm f; mkdir d; touch d/x") == (2, {"d/x": b"", "f~": b"2"})
        assert len(set(used)) == 1

        await delete("d/x")
        await put("d", b"a file now")
        assert await turn("true") == (2, {"d": b"a file now", "f~": b"2"})
        await gateway.billing.change_plan("ada", "starter", immediately=True)
        for thread, options in (("t1", {}), ("t2", {"live": True})):
            with pytest.raises(errors.ComputeQuotaExceeded):
                await gateway.turn("ada", thread, **options).__aenter__()
        assert await gateway.workdirs.find("ada", "t2") is None
