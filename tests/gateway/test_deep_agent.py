from datetime import timedelta

import anyio
import pytest
from deepagents import create_deep_agent
from langchain_core.messages import ToolMessage

from gateway_client import EnvironmentRef, State, SyncComputeClient, routes
from gateway_client.client.lazy import LazyEnvironment
from gateway_client.database import tables
from gateway_client.database.columns import utc_now
from gateway_client.deepagents import ContainerSandboxBackend
from tests.harness.billing import rows
from tests.harness.gateway import eventually, tree_of
from tests.harness.installs import run
from tests.harness.models import model_that_calls
from tests.harness.relay import Relay


@pytest.fixture(scope="module")
def shared_daemon(podman_daemon):
    return podman_daemon


def agent_that_calls(backend, *calls):
    return create_deep_agent(model_that_calls(*calls), backend=backend)


def answers_in(state):
    assert state["messages"][-1].content == "Done."
    return [each.text for each in state["messages"] if isinstance(each, ToolMessage)]


TASK = {"messages": [("user", "Go on.")]}
ANALYSIS = "import pandas\nprint('mean', pandas.read_csv('data.csv').value.mean())\n"


async def test_a_whole_agent_over_three_turns_and_a_restart(running, service, kind):
    """LangChain's async side needs asyncio, so under Trio the agent runs in a thread."""
    seconds = 35 if kind == "postgresql" else 8

    async def converse(thread_id, *calls, meanwhile=None):
        async with gateway.turn("ada", thread_id) as turn, anyio.create_task_group() as tasks:
            if meanwhile:
                tasks.start_soon(meanwhile, turn)
            agent = agent_that_calls(ContainerSandboxBackend(turn.sandbox), *calls)
            if kind == "postgresql":
                return answers_in(await agent.ainvoke(TASK))
            return answers_in(await anyio.to_thread.run_sync(agent.invoke, TASK))

    async def restart_during_the_long_command(turn):
        async def has_begun():
            folder = turn.sandbox.made and service.sandbox_folder(turn.sandbox.made.environment_id)
            return folder and (folder / "workspace/tally").exists()

        await eventually(has_begun)
        await anyio.to_thread.run_sync(service.restart)

    async with running(EXECUTION_RETRY_SECONDS="60") as gateway:
        storage = gateway.storage
        await storage.put_file("ada", "data.csv", b"value\n1\n2\n6\n", thread_id="t1")
        await storage.put_file("ada", "scrap.txt", b"x", thread_id="t1")
        answers = await converse(
            "t1",
            ("write_file", {"file_path": "/analyse.py", "content": ANALYSIS}),
            ("execute", {"command": f"echo t >> tally; sleep {seconds}; cat tally; rm tally"}),
            ("execute", {"command": "python analyse.py | tee final_report.md"}),
            ("edit_file", {"file_path": "/data.csv", "old_string": "6", "new_string": "9"}),
            ("delete", {"file_path": "/scrap.txt"}),
            meanwhile=restart_during_the_long_command,
        )
        assert answers[1].startswith("t\n\n")
        assert "mean 3.0" in answers[2]

        listing, rerun, absent = await converse(
            "t1",
            ("ls", {"path": "/"}),
            ("execute", {"command": "python analyse.py"}),
            ("read_file", {"file_path": "/scrap.txt"}),
        )
        assert ("/final_report.md" in listing, "scrap" in listing) == (True, False)
        assert ("mean 4.0" in rerun, "not found" in absent) == (True, True)

        await converse("t2", ("write_file", {"file_path": "/final_report.md", "content": "two"}))
        assert (await tree_of(storage))["/workspace/final_report.md"] == b"mean 3.0\n"
        assert await tree_of(storage, "t2") == {"/workspace/final_report.md": b"two"}
        assert len(await gateway.billing.charges("ada")) == 3


@pytest.fixture
def relay(service):
    with Relay(service.url) as running:
        yield running


@pytest.fixture
def backend(service, relay):
    client = SyncComputeClient(relay.url, service.secret, retry_seconds=0)
    with client:
        yield ContainerSandboxBackend(LazyEnvironment(client, "ada", "t1"))


def test_virtual_paths_lead_into_the_workspace(backend):
    for path in ("/a/one.py", "/workspace/a/two.py", "/__global__/three.py", "/tmp/four.py"):
        assert backend.write(path, "needle\n").path == path
    assert backend.execute("ls a").output == "one.py\ntwo.py\n"
    assert [each["path"] for each in backend.ls("/a").entries] == ["/a/one.py", "/a/two.py"]
    assert [each["path"] for each in backend.glob("t*.py").matches] == ["/a/two.py"]
    assert backend.grep("needle", "/workspace", "one.*").matches[0]["path"] == "/workspace/a/one.py"
    assert backend.read("/../etc/passwd").error.startswith("InvalidPath")
    assert backend.write("/threads/t2/f", "x").error.startswith("ReadOnlyPath")
    assert backend.write("/big", "a" * 100_000).error is None
    assert backend.edit("/big", "a" * 100_000, "b" * 100_000).occurrences == 1
    assert {each.logical_path for each in backend.destroy().artifacts} == {
        *("/workspace/a/one.py", "/workspace/a/two.py", "/workspace/big", "/__global__/three.py")
    }


def test_an_outage_is_an_error_and_never_an_empty_result(backend, relay):
    backend.write("/f", "x")
    relay.refuse_requests_with = b" HTTP/1.1"
    # Calls on a WebSocket that is already open have no such line.
    relay.cut()
    for result in (
        *(backend.ls("/"), backend.glob("*"), backend.grep("x"), backend.read("/f")),
        *(backend.write("/f", "y"), backend.edit("/f", "x", "y"), backend.delete("/f")),
        *(*backend.upload_files([("/f", b"y")]), *backend.download_files(["/f"])),
    ):
        assert result.error.startswith("ComputeUnavailable")
    refused = backend.execute("true")
    assert (refused.exit_code, refused.output[:18]) == (125, "ComputeUnavailable")
    relay.refuse_requests_with = None
    assert backend.execute("cat f; echo E >&2; exit 3").output == "x\nE\n"


def test_skills_and_memory_stay_on_the_gateway_and_large_output_in_the_sandbox(backend, tmp_path):
    for name in ("skills", "memory"):
        (tmp_path / name).mkdir()
    (tmp_path / "skills/how.md").write_text("Be brief.")
    agent = agent_that_calls(
        backend.with_local(skills=tmp_path / "skills", memory=tmp_path / "memory"),
        ("write_file", {"file_path": "/skills/how.md", "content": "Changed."}),
        ("read_file", {"file_path": "/skills/how.md"}),
        ("write_file", {"file_path": "/memory/note.md", "content": "Noted."}),
        ("execute", {"command": "ls -A /skills /memory /workspace"}),
        ("execute", {"command": "seq 100000"}),
        ("grep", {"pattern": "54321", "path": "/large_tool_results", "output_mode": "content"}),
    )
    refusal, skill, _, seen, large, found = answers_in(agent.invoke(TASK))
    assert "read-only" in refusal
    assert ("Be brief." in skill, (tmp_path / "memory/note.md").read_text()) == (True, "Noted.")
    assert ".md" not in seen
    assert (len(large) < 10_000, "54321" in found) == (True, True)


def test_a_command_that_fails_on_a_file_tools_path_gets_the_real_one(backend):
    backend.write("/analyse.py", "print(open('/my data/in.csv').read())")
    for path in ("/my data/in.csv", "/home/user/a.txt", "/bin/tool", "/large_tool_results/c1"):
        backend.write(path, "x")
    for command, hint in {
        "python3 /analyse.py": "/workspace/analyse.py for /analyse.py",
        "python3 analyse.py 2>&1 | tail -1": "/workspace/my data for /my data",
        "cat /home/user/a.txt": "/workspace/home/user/a.txt for /home/user/a.txt",
        "wc /large_tool_results/c1": "/workspace/.exec-service/large_tool_results for /large",
        "echo x > /out.txt": "can write in /workspace",
    }.items():
        assert hint in backend.execute(command).output.splitlines()[-1]
    for command in ("echo /analyse.py", "/bin/false", "cat /absent x/analyse.py /analyse.pyc"):
        assert "/workspace" not in backend.execute(command).output


def test_what_deepagents_offloads_is_no_file_of_the_users(backend):
    history, blob = "/conversation_history/s.md", f"/blobs/{'0' * 64}"
    agent = agent_that_calls(backend, ("execute", {"command": "seq 100000"}))
    assert "/large_tool_results/call_0" in answers_in(agent.invoke(TASK))[0]
    earlier = "54321 was said\n" * 100_000
    assert backend.write(history, earlier).error is None
    assert backend.edit(history, earlier, earlier + "and more").error is None
    assert backend.download_files([history])[0].content.endswith(b"said\nand more")
    assert backend.upload_files([(blob, b"media"), ("/blobs/own", b"54321")])[0].error is None

    assert backend.glob("/large_tool_results/*").matches[0]["path"] == "/large_tool_results/call_0"
    assert [each["path"] for each in backend.ls("/").entries] == ["/blobs"]
    assert backend.execute("cat .exec-service/.gitignore").output == "*\n"
    own = {"/blobs/own", "/top", "/.exec/own", "/.exec-services/own"}
    backend.upload_files([(path, b"54321") for path in own])
    found = backend.grep("54321")
    assert ({each["path"] for each in found.matches}, found.truncated) == (own, False)
    assert {each.logical_path[10:] for each in backend.destroy().artifacts} == own


async def test_a_later_turn_can_read_what_was_offloaded(running):
    async with running() as gateway:
        async with gateway.turn("ada", "t1") as turn:
            await ContainerSandboxBackend(turn.sandbox).awrite("/large_tool_results/c1", "kept")
        assert (await tree_of(gateway.storage), turn.result.problems) == ({}, [])
        async with gateway.turn("ada", "t1") as turn:
            read = await ContainerSandboxBackend(turn.sandbox).aread("/large_tool_results/c1")
        assert read.file_data["content"] == "kept"


def test_a_backend_without_a_gateway_can_have_sub_agents(service):
    variables = service.client_variables
    backend = ContainerSandboxBackend.from_env(variables, user_id="ada", thread_id="t1")
    child = backend.child()
    assert child.execute("echo shared > f; sleep 900 &").exit_code == 0
    child.destroy()
    assert backend.execute("cat f; pgrep sleep").output == "shared\n"
    backend.destroy()


_USES_THE_PROVIDER = """
from deepagents_code.integrations.sandbox_factory import create_sandbox, get_default_working_dir

with create_sandbox("exec-service") as sandbox:
    sandbox.write("/workspace/f.txt", "hi")
    with create_sandbox("exec-service", sandbox_id=sandbox.id) as again:
        found = again.glob("*.txt").matches[0]["path"]
        print(get_default_working_dir("exec-service"), again.read(found).file_data["content"])
    print(sandbox.execute("cat f.txt").output, sandbox.id)
"""


def test_deepagents_code_finds_the_provider(installs, service, tmp_path):
    """It pins its own dependencies, the oldest deepagents that we allow among them."""
    client = f"{installs.client_wheel}[deepagents]"
    programs = installs.install("deepagents-code", client, "deepagents-code==0.1.57", locked=False)
    variables = service.client_variables | {"HOME": str(tmp_path)}
    said = run(programs / "python", "-I", "-c", _USES_THE_PROVIDER, env=variables).splitlines()
    assert "/workspace hi" in said
    [identifier] = [line[3:] for line in said if line.startswith("hi env_")]
    assert service.state_of(EnvironmentRef(identifier, *["deepagents-code"] * 2)) == State.STOPPED


@pytest.mark.root
@pytest.mark.parametrize("kind", ["sqlite"])
async def test_a_kept_sandbox_is_frozen_and_keeps_its_variables(running, service, kind):
    client = service.client
    async with running() as gateway:
        async with gateway.turn("ada", "t1", keep_seconds=86_400) as first:
            await first.compute.run_python(await first.environment(), "x = 41")
        [hold] = rows(gateway.database, tables.holds)
        assert (first.result.is_paused, hold["minutes"]) == (True, 1)
        assert first.result.kept_until > utc_now() + timedelta(hours=23)
        async with gateway.turn("ada", "t1", keep_seconds=60, pause="never") as turn:
            began = utc_now()
            ran = await turn.compute.run_python(await turn.environment(), "print(x + 1)")
        assert (ran.stdout, ran.notices, turn.lost_processes) == ("42\n", [], None)
        assert (turn.result.is_paused, service.state_of(turn.sandbox.made)) == (
            False,
            "RUNNING",
        )
        async with gateway.turn("ada", "t1") as last:
            pass
    [record] = client.admin(routes.PENDING_USAGE, environment_id=last.result.environment_id).records
    [(_, paused_at), (resumed_at, _)] = record.running_intervals
    assert paused_at < resumed_at < began
    assert last.result.charge.runtime_seconds == record.runtime_seconds
