"""The tools, grouped by what their size counts. Each scenario leaves nothing behind."""

import contextlib
import io
import shutil
import tarfile
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path

import anyio

from benchmarks.scaling.stopwatch import Stopwatch
from gateway_client import ComputeClient, Environment, InputObject, State, Workdir

_USER = "bench"
_LINE = "x" * 49 + "\n"
_SERVER = """
import socket
server = socket.create_server(("127.0.0.1", 8000))
print(flush=True)
server.accept()[0].sendall(bytes({size}))
"""


def make_files(folder: str, count: int) -> str:
    """A command that fills one folder with small files."""
    return f"mkdir -p {folder} && for n in $(seq {count}); do echo $n > {folder}/$n; done"


async def _run(client: ComputeClient, env: Environment, command: str) -> None:
    result = await client.execute_command(env, command)
    assert result.exit_code == 0, result


@contextlib.asynccontextmanager
async def _environment(
    client: ComputeClient, scope: str | None = None
) -> AsyncIterator[Environment]:
    env = await client.create_environment(user_id=_USER, thread_id="t", runtime_scope_id=scope)
    yield env
    await client.destroy_environment(env, persist_outputs=False)


@contextlib.asynccontextmanager
async def _workdir(client: ComputeClient) -> AsyncIterator[Workdir]:
    yield (workdir := await client.create_workdir(user_id=_USER))
    await client.delete_workdir(workdir)


async def _receive(receive: Callable[[], Awaitable[bytes]], at_least: int) -> None:
    while data := await receive():
        at_least -= len(data)
    assert at_least <= 0


async def commands(client: ComputeClient, size: int, watch: Stopwatch) -> None:
    text, prints = _LINE * (size // len(_LINE)), f"yes {_LINE.strip()} | head -c {size}"
    # A command may have 64 KiB.
    script = f": {_LINE}" * (size // 1000)

    async def follow(command_id: str) -> None:
        assert sum([len(p.stdout) async for p in client.follow_command(env, command_id)]) == size

    async def read_port() -> None:
        async with client.connect_port(env, 8000) as port:
            await _receive(port.receive, size)

    async with _environment(client) as env:
        await client.execute_in_session(env, "true")
        await client.run_python(env, "pass")
        await watch("execute_command, stdout", client.execute_command(env, prints))
        await watch("execute_command, stderr", client.execute_command(env, f"{prints} >&2"))
        await watch("execute_command, stdin", client.execute_command(env, "wc", stdin=text))
        await watch("execute_in_session, stdout", client.execute_in_session(env, prints))
        await watch("execute_in_session, command", client.execute_in_session(env, script))
        code = f"for _ in range({size // len(_LINE)}): print({_LINE.strip()!r})"
        await watch("run_python, stdout", client.run_python(env, code))
        await watch("run_python, code", client.run_python(env, f"text = '''{text}'''"))
        await watch("start_command, stdin", client.start_command(env, "wc", stdin=text))
        cat = (await client.start_command(env, "cat", keep_stdin_open=True)).command_id
        await watch("send_command_input", client.send_command_input(env, cat, text, close=True))
        await watch("wait_command", client.wait_command(env, cat))
        await watch("read_command_output, all pages", follow(cat))
        terminal_id = (await client.open_terminal(env, f"read; {prints}")).terminal_id
        async with client.connect_terminal(env, terminal_id) as terminal:
            await terminal.send(b"\n")
            await watch("connect_terminal", _receive(terminal.receive, size))
        await client.start_command(env, "python3", stdin=_SERVER.format(size=size), wait_seconds=30)
        await watch("connect_port", read_port())


async def one_file(client: ComputeClient, size: int, watch: Stopwatch) -> None:
    path, lines = "/workspace/f", size // len(_LINE)
    text = _LINE * (lines - 1) + "last\n"
    async with _environment(client) as env, _workdir(client) as workdir:
        await watch("write_file", client.write_file(env, path, text))
        await watch("read_file, the last page", client.read_file(env, path, offset=lines - 2000))
        await watch("grep_files", client.grep_files(env, "la.t", path, regex=True))
        await watch("edit_file, one line", client.edit_file(env, path, "last", "end"))
        await watch("edit_file, all", client.edit_file(env, path, "x\n", "y\n", replace_all=True))
        await watch("upload_file", client.upload_file(env, path, text.encode()))
        await watch("download_file", client.download_file(env, path))
        await watch("upload_workdir_file", client.upload_workdir_file(workdir, path, text.encode()))
        await watch("download_workdir_file", client.download_workdir_file(workdir, path))
        preview = client.preview_workdir_file(workdir, path, max_bytes=size)
        await watch("preview_workdir_file", preview)


async def large_file(client: ComputeClient, size: int, watch: Stopwatch) -> None:
    path, data = "/workspace/f", b"x" * size
    async with _environment(client) as env, _workdir(client) as workdir:
        await watch("upload_file", client.upload_file(env, path, data))
        await watch("download_file", client.download_file(env, path))
        await watch("sync_outputs", client.sync_outputs(env))
        await watch("upload_workdir_file", client.upload_workdir_file(workdir, path, data))
        await watch("download_workdir_file", client.download_workdir_file(workdir, path))


async def tree(client: ComputeClient, count: int, watch: Stopwatch) -> None:
    async def changes(cursor: str) -> None:
        while (page := await client.watch_files(env, cursor=cursor)).events:
            cursor = page.cursor
        assert not page.overflowed

    async def pause() -> None:
        await client.pause_environment(env)
        paused = partial(client.list_all_environments, state=State.PAUSED)
        while not (await paused()).environments[0].is_on_disk:
            await anyio.sleep(0.02)

    async with _environment(client) as env:
        await _run(client, env, make_files("/tmp/d", count))
        await watch("move_file, between mounts", client.move_file(env, "/tmp/d", "/workspace/d"))
        await watch("list_dir", client.list_dir(env, "/workspace/d"))
        await watch("glob_files", client.glob_files(env, "**/*77"))
        await watch("grep_files", client.grep_files(env, "77"))
        await watch("get_resource_usage", client.get_resource_usage(env))
        cursor = (await watch("watch_files, the start", client.watch_files(env))).cursor
        await _run(client, env, "touch d/*[1-5]")
        await watch("watch_files, all pages", changes(cursor))
        snapshot_id = (
            await watch("snapshot_environment", client.snapshot_environment(env))
        ).snapshot_id
        await watch("delete_file", client.delete_file(env, "/workspace/d", recursive=True))
        await watch("roll_back_environment", client.roll_back_environment(env, snapshot_id))
        [child] = await watch("fork_environment", client.fork_environment(env, 1))
        await client.destroy_environment(child, persist_outputs=False)
        await watch("pause_environment, until on disk", pause())
        await watch("resume_environment", client.resume_environment(env))
        await watch("delete_snapshot", client.delete_snapshot(snapshot_id, user_id=_USER))


async def stored_files(client: ComputeClient, count: int, watch: Stopwatch) -> None:
    async with _environment(client) as env:
        await _run(client, env, f"{make_files('d', count)} && {make_files('.git', count)}")
        synced = await watch("sync_outputs", client.sync_outputs(env))
        await watch("sync_outputs, no change", client.sync_outputs(env))
        await watch("get_environment_history", client.get_environment_history(env))
    facts = {"object_key", "sha256", "size_bytes", "modified_us"}
    inputs = [
        InputObject(mount_path=each.logical_path, **each.model_dump(include=facts))
        for each in synced.artifacts
    ]
    names, archives = [each.mount_path for each in inputs], [synced.archives[0].as_input()]
    create = client.create_environment(
        user_id=_USER, thread_id="t", input_objects=inputs, archives=archives
    )
    env = await watch("create_environment", create)
    await watch("add_inputs, removals", client.add_inputs(env, [], removed_paths=names))
    await watch("add_inputs", client.add_inputs(env, inputs))
    await watch("sync_outputs, output_paths", client.sync_outputs(env, output_paths=names[::2]))
    await _run(client, env, "mv d e")
    ended = await watch("destroy_environment", client.destroy_environment(env))
    assert len(ended.artifacts) == len(ended.deleted_paths) == count


async def workdir_files(client: ComputeClient, count: int, watch: Stopwatch) -> None:
    async def hash_all(offset: int = 0) -> None:
        while (page := await client.hash_workdir_files(workdir, offset=offset)).truncated:
            offset += len(page.files)

    async def list_all(after: str = "") -> None:
        while (page := await client.list_workdir_files(workdir, folder, after=after)).truncated:
            after = page.entries[-1].name

    folder, packed = "/workspace/d", io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for number in range(count):
            member = tarfile.TarInfo(f"{'de'[number % 2]}/{number}")
            member.size = len(_LINE)
            tar.addfile(member, io.BytesIO(_LINE.encode()))
    packed.seek(0)
    workdir = await client.create_workdir(user_id=_USER)
    await watch("unpack_workdir_files", client.unpack_workdir_files(workdir, packed))
    await watch("get_workdir", client.get_workdir(workdir))
    await watch("list_workdir_files, all pages", list_all())
    await watch("hash_workdir_files, all pages", hash_all())
    await watch("glob_workdir_files", client.glob_workdir_files(workdir, "**/*77"))
    await watch("grep_workdir_files", client.grep_workdir_files(workdir, "77"))
    await watch("delete_workdir_file", client.delete_workdir_file(workdir, folder, recursive=True))
    await watch("delete_workdir", client.delete_workdir(workdir))


async def handles(client: ComputeClient, count: int, watch: Stopwatch) -> None:
    async with _environment(client) as env, contextlib.AsyncExitStack() as stack:
        for _ in range(count):
            await client.wait_command(env, (await client.start_command(env, "true")).command_id)
            await stack.enter_async_context(_workdir(client))
            await client.expose_port(env, 8000)
        await watch("list_commands", client.list_commands(env))
        await watch("get_environment_history", client.get_environment_history(env))
        await watch("list_previews", client.list_previews(env))
        await watch("list_workdirs", client.list_workdirs(user_id=_USER))


async def runs(client: ComputeClient, count: int, watch: Stopwatch) -> None:
    async with _environment(client, "scope") as env:
        root = await client.begin_run(env)
        for _ in range(count):
            await client.begin_run(env, parent_run_id=root.run_id)
        await watch("begin_run, one more", client.begin_run(env, parent_run_id=root.run_id))
        await watch("end_run", client.end_run(root, keep_environment=True))


async def skills(client: ComputeClient, root: Path, count: int, watch: Stopwatch) -> None:
    (root / "skill").mkdir()
    for number in range(count):
        (root / "skill" / str(number)).write_text(_LINE)
    async with _environment(client):
        await watch("grant_skill", client.grant_skill("skill", user_id=_USER))
        await watch("revoke_skill", client.revoke_skill("skill", user_id=_USER))
    shutil.rmtree(root / "skill")


# What the size counts, the usual size, the number of rounds, and the scenario. Those with one round
# take long to run or to set up.
SCENARIOS = (
    ("Bytes of input or output", 100_000, 3, commands),
    ("Bytes in a file", 100_000, 3, one_file),
    ("Bytes in a streamed file", 5_000_000, 3, large_file),
    ("Files in a folder", 1000, 3, tree),
    ("Files that are stored", 200, 1, stored_files),
    ("Files in a workdir", 2000, 3, workdir_files),
    ("Commands, previews, workdirs", 10, 1, handles),
    ("Child runs", 100, 1, runs),
)
