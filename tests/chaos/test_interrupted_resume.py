"""The daemon dies after a resume is stored and before the sandbox is thawed.

The row then says RUNNING. The next daemon's first call must find the environment paused, however
long its task takes to start.
"""

import contextlib
import signal

import httpx
import pytest
import trio

from daemon.api.e2b.names import environment_id_of
from gateway_client import EnvironmentRef, State, errors
from gateway_client.contract import tokens
from supervisor.environments.task.running import Running
from tests.chaos.armed import arm
from tests.harness.daemon import Daemon
from tests.harness.mcp import call, over_http
from tests.harness.previews import cause, start_app, visitor

pytestmark = pytest.mark.root


def arm_and_delay_adoption():
    arm()
    adopt = Running.adopt

    async def delayed(running):
        await trio.sleep(1)
        await adopt(running)

    Running.adopt = delayed


@pytest.fixture
def service():
    settings = {"warm_pools.enabled": False, "snapshots.min_free_memory_percent": 0}
    daemon = Daemon("podman", settings)
    daemon.prepare = arm_and_delay_adoption
    with daemon:
        yield daemon
        daemon.assert_no_traceback()


def interrupt_a_resume(service, env):
    assert service.client.pause_environment(env).processes_kept
    (service.folder / "armed").write_text("not yet thawed")
    with contextlib.suppress(errors.ComputeUnavailable):
        service.client.resume_environment(env)
    assert service.process.wait(90) == -signal.SIGKILL
    service.start()


def test_the_status_is_paused_and_the_outage_is_not_counted(service):
    client, env = service.client, service.create(runtime_scope_id="scope")
    interrupt_a_resume(service, env)
    first = client.get_environment_status(env)
    with pytest.raises(errors.EnvironmentNotRunning):
        client.begin_run(env, run_id="run")
    assert first.state == State.PAUSED
    assert first.runtime_seconds == client.pause_environment(env).runtime_seconds


def test_e2b_connects_and_resumes_at_any_request(service):
    grant = tokens.make_grant(3600, kind="e2b", user_id="ada", thread_id="t")
    headers = {"X-API-Key": tokens.mint(service.secret, grant)}
    with httpx.Client(base_url=f"{service.url}/e2b", headers=headers, timeout=60) as api:
        new = {"timeout": 300, "autoResume": {"enabled": True}}
        sandbox = api.post("/v2/sandboxes", json=new).json()
        sandbox_id = sandbox["sandboxID"]
        env = EnvironmentRef(environment_id_of(sandbox_id), "ada", "t")
        # Only the first would extend a sandbox that runs.
        for seconds in (600, 60):
            interrupt_a_resume(service, env)
            answer = api.post(f"/sandboxes/{sandbox_id}/connect", json={"timeout": seconds})
            assert answer.status_code == 201, answer.text
            assert service.client.execute_command(env, "echo runs").stdout == "runs\n"

        interrupt_a_resume(service, env)
        access = {"E2b-Sandbox-Id": sandbox_id, "X-Access-Token": sandbox["envdAccessToken"]}
        answer = api.post("/files", params={"path": "/workspace/f"}, headers=access, content=b"1")
        assert answer.is_success, answer.text


async def test_an_mcp_call_resumes(service):
    token = service.client.mcp_token(user_id="ada", thread_id="t")
    async with over_http(service, token) as client:
        ran = await call(client, "execute_in_session", command="x=kept")
    interrupt_a_resume(service, EnvironmentRef(ran["environment_id"], "ada", "t"))
    async with over_http(service, token) as client:
        assert (await call(client, "execute_in_session", command="echo $x"))["stdout"] == "kept\n"


def test_a_visit_resumes(service):
    client, env = service.client, service.create()
    preview = client.expose_port(env, start_app(client, env), resume_on_visit=True)
    interrupt_a_resume(service, env)
    with visitor(preview) as http:
        assert cause(http.get("/")) == (200, None)
    assert service.state_of(env) == State.RUNNING
