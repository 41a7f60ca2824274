"""Calls that meet a RUNNING row with a frozen sandbox, and must take it for paused.

That happens while a pause is under way, and after a daemon has died between a resume and its thaw.
"""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import trio

from daemon.api.e2b.names import environment_id_of
from gateway_client import EnvironmentRef, State, errors
from gateway_client.contract import tokens
from runtime.backends.local.backend import LocalBackend
from supervisor.environments.task.running import Running
from tests.chaos.armed import arm
from tests.harness.daemon import Daemon
from tests.harness.mcp import call, over_http
from tests.harness.previews import cause, start_app, visitor
from tests.harness.waiting import wait_for

pytestmark = pytest.mark.root


def arm_and_delay():
    arm()
    adopt, freeze = Running.adopt, LocalBackend.freeze

    async def adopt_late(running):
        await trio.sleep(1)
        await adopt(running)

    async def freeze_slowly(backend, sandbox_id):
        await freeze(backend, sandbox_id)
        await trio.Path("frozen").touch()
        await trio.sleep(1)

    Running.adopt, LocalBackend.freeze = adopt_late, freeze_slowly


@pytest.fixture
def service():
    settings = {"warm_pools.enabled": False, "snapshots.min_free_memory_percent": 0}
    daemon = Daemon("podman", settings)
    daemon.prepare = arm_and_delay
    with daemon:
        yield daemon
        daemon.assert_no_traceback()


def interrupt_a_resume(service, env):
    paused = service.client.pause_environment(env)
    assert paused.processes_kept
    (service.folder / "armed").write_text("not yet thawed")
    with contextlib.suppress(errors.ComputeUnavailable):
        service.client.resume_environment(env)
    assert service.process.wait(90) == -signal.SIGKILL
    service.start()
    return paused


@pytest.fixture(params=["crash", "pause under way"])
def freeze(request, service):
    def begin_a_pause(service, env):
        (frozen := service.folder / "frozen").unlink(missing_ok=True)
        pool.submit(service.client.pause_environment, env)
        wait_for(frozen.exists, "the freeze")

    with ThreadPoolExecutor() as pool:
        yield interrupt_a_resume if request.param == "crash" else begin_a_pause


def test_the_status_is_paused_and_the_outage_is_not_counted(service):
    client, env = service.client, service.create(runtime_scope_id="scope")
    paused = interrupt_a_resume(service, env)
    first = client.get_environment_status(env)
    with pytest.raises(errors.EnvironmentNotRunning):
        client.begin_run(env, run_id="run")
    assert first.state == State.PAUSED
    assert first.runtime_seconds == paused.runtime_seconds


def test_e2b_connects_and_resumes_at_any_request(service, freeze):
    grant = tokens.make_grant(3600, kind="e2b", user_id="ada", thread_id="t")
    headers = {"X-API-Key": tokens.mint(service.secret, grant)}
    with httpx.Client(base_url=f"{service.url}/e2b", headers=headers, timeout=60) as api:
        new = {"timeout": 300, "autoResume": {"enabled": True}}
        sandbox = api.post("/v2/sandboxes", json=new).json()
        sandbox_id = sandbox["sandboxID"]
        env = EnvironmentRef(environment_id_of(sandbox_id), "ada", "t")
        # Only the first would extend a sandbox that runs.
        for seconds in (600, 60):
            freeze(service, env)
            answer = api.post(f"/sandboxes/{sandbox_id}/connect", json={"timeout": seconds})
            assert answer.status_code == 201, answer.text
            assert service.client.execute_command(env, "echo runs").stdout == "runs\n"

        freeze(service, env)
        access = {"E2b-Sandbox-Id": sandbox_id, "X-Access-Token": sandbox["envdAccessToken"]}
        answer = api.post("/files", params={"path": "/workspace/f"}, headers=access, content=b"1")
        assert answer.is_success, answer.text


async def test_an_mcp_call_resumes(service, freeze):
    token = service.client.mcp_token(user_id="ada", thread_id="t")
    async with over_http(service, token) as client:
        ran = await call(client, "execute_in_session", command="x=kept")
    freeze(service, EnvironmentRef(ran["environment_id"], "ada", "t"))
    async with over_http(service, token) as client:
        assert (await call(client, "execute_in_session", command="echo $x"))["stdout"] == "kept\n"


def test_a_visit_resumes(service, freeze):
    client, env = service.client, service.create()
    preview = client.expose_port(env, start_app(client, env), resume_on_visit=True)
    freeze(service, env)
    with visitor(preview) as http:
        assert cause(http.get("/")) == (200, None)
    assert service.state_of(env) == State.RUNNING
