"""The client and the daemon, with a real nginx or Squid between them."""

import contextlib
import os
import ssl
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
from httpx_ws import connect_ws

from daemon.api.mcp import endpoint
from gateway_client import SyncComputeClient, errors
from supervisor.objects import s3, stalls
from tests.harness.daemon import Daemon
from tests.harness.docs import examples
from tests.harness.installs import CHECKOUT
from tests.harness.mcp import call, over_http
from tests.harness.proxies import documented_block, make_certificate, nginx, squid
from tests.harness.relay import Relay
from tests.harness.terminals import Remote
from tests.harness.waiting import free_port, wait_for
from tests.simulation.world import at_once
from workers import health

# Each location has nginx's defaults but for its timeout, and ends a silent call in its own way.
IMPATIENT = """
server {
    listen 127.0.0.1:PORT;
    proxy_read_timeout 700ms;
    location /504/ { proxy_pass DAEMON/; }
    location /502/ { proxy_pass DAEMON/; error_page 504 = @502; }
    location /503/ { proxy_pass DAEMON/; error_page 504 = @503; }
    location /cut/ { proxy_pass DAEMON/; error_page 504 = @cut; }
    location /unheard/ { proxy_pass DAEMON/; proxy_ignore_client_abort on; }
    location /brief/ { proxy_pass DAEMON/; proxy_read_timeout 5s; }
    location /patient/ { proxy_pass DAEMON/; proxy_read_timeout 60s; }
    location ~ ^/(50.|cut|unheard)/health$ { rewrite ^ /patient/health last; }
    location /hung/ { proxy_pass HUNG/; }
    location /down/ { proxy_pass http://127.0.0.1:CLOSED/; }
    FOR_BROWSERS
    location @502 { return 502; }
    location @503 { return 503; }
    location @cut { return 444; }
}
"""
SLOW = "echo once >> count; sleep 2.5; until [ -e go ]; do sleep .1; done; cat count"


def set_timers():
    """The daemon outwaits a stalled store, so only the proxy ends a call."""
    endpoint._KEEPALIVE_SECONDS = 0.1
    stalls.STALL_SECONDS = s3.STALL_SECONDS = health.INTERVAL_SECONDS = 3600


@pytest.fixture(scope="module")
def store(minio):
    with Relay(minio.endpoint) as relay:
        yield relay


@pytest.fixture(scope="module")
def service(minio, store):
    limits = {"throttle.user_calls_in_flight": 2, "local.max_envs_per_user": 2}
    made = Daemon(settings=minio.settings(store.url) | limits)
    made.prepare = set_timers
    with made:
        yield made
        made.assert_no_traceback()


@pytest.fixture(scope="module")
def proxy(service, tmp_path_factory):
    certificate, key = make_certificate(tmp_path_factory.mktemp("keys"), "IP:127.0.0.1")
    [for_browsers] = examples(CHECKOUT / "docs/proxies.md", "conf")
    port, tls_port = free_port(), free_port()
    with Relay(service.url) as hung:
        hung.stall()
        config = IMPATIENT.replace("FOR_BROWSERS", for_browsers)
        for old, new in {
            "PORT": port,
            "DAEMON": service.url,
            "http://127.0.0.1:9020": service.url,
            "HUNG": hung.url,
            "CLOSED": free_port(),
        }.items():
            config = config.replace(old, str(new))
        config += documented_block(service.url, tls_port, certificate, key)
        with nginx(config, tls_port) as log:
            yield SimpleNamespace(
                url=f"http://127.0.0.1:{port}",
                documented=f"https://127.0.0.1:{tls_port}/exec",
                certificate=certificate,
                log=log,
            )


@pytest.fixture
def through(service, proxy):
    """A client whose `retry_seconds` are over before its call is."""
    with contextlib.ExitStack() as clients:
        yield lambda location, seconds=1: clients.enter_context(
            SyncComputeClient(f"{proxy.url}/{location}", service.secret, retry_seconds=seconds)
        )


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [each.result() for each in [pool.submit(each) for each in calls]]


def test_a_call_that_outlasts_the_proxys_timeout_returns_its_result_and_runs_once(
    service, proxy, through
):
    def case(user_id, location, work):
        client, env = through(location), service.create(user_id)
        envs.append(env)
        return lambda: (work(client, env), client.destroy_environment(env).usage.command_count)

    def end_the_commands_once_one_was_cut_twice():
        line = '/504/tools/execute_command HTTP/1.1" 504'
        try:
            wait_for(lambda: proxy.log.read_text().count(line) >= 2, "two timeouts")
        finally:
            for env in envs[:8]:
                service.make_file(env.environment_id, "/workspace/go")

    def command(client, env):
        return client.execute_command(env, SLOW).stdout

    def session(client, env):
        return client.execute_in_session(env, SLOW).stdout

    def python(client, env):
        return client.run_python(env, f"import os; _ = os.system({SLOW!r})").stdout

    def stream(client, env):
        return "".join(part.stdout for part in client.stream_command(env, SLOW))

    def wait(client, env):
        started = client.start_command(env, "sleep 600")
        return client.wait_command(env, started.command_id, wait_seconds=2.1).running

    def queued(client, env):
        service.create(env.user_id)
        with pytest.raises(errors.TooManyEnvironments):
            client.create_environment(user_id=env.user_id, thread_id="t", wait_seconds=2.5)

    cases = [(each, command) for each in ("502", "503", "504", "cut", "unheard")]
    cases += [("504", each) for each in (session, python, stream, wait, queued)]
    envs = []
    calls = [case(f"user{n}", *each) for n, each in enumerate(cases)]
    *results, _ = together(*calls, end_the_commands_once_one_was_cut_twice)
    assert results == [("once\n", 1)] * 8 + [(True, 1), (None, 0)]
    assert "TooManyCalls" not in service.log_text()


def test_calls_that_move_files_outlast_it_too(service, minio, store, proxy, through):
    client, given = through("504"), minio.put("/workspace/in.txt", b"in")
    synced, added, ended = (service.create(user_id) for user_id in ("sy", "ad", "en"))
    for env in (synced, ended):
        service.client.write_file(env, "/workspace/out.txt", "out")

    def restore_once_each_was_cut_twice():
        names = ("create_environment", "sync_outputs", "add_inputs", "destroy_environment")
        lines, start = [f'/{name} HTTP/1.1" 504' for name in names], len(proxy.log.read_text())
        try:
            wait_for(lambda: min(map(proxy.log.read_text()[start:].count, lines)) >= 3, "timeouts")
        finally:
            store.restore()

    store.stall()
    created, sync, _, destroy, _ = together(
        lambda: client.create_environment(user_id="cr", thread_id="t", input_objects=[given]),
        lambda: client.sync_outputs(synced),
        lambda: client.add_inputs(added, [given]),
        lambda: client.destroy_environment(ended),
        restore_once_each_was_cut_twice,
    )
    assert len(client.list_environments(user_id="cr", thread_id="t").environments) == 1
    assert [client.download_file(each, given.mount_path) for each in (created, added)] == [
        b"in"
    ] * 2
    assert sync.changed_paths == ["/workspace/out.txt"]
    assert (len(destroy.artifacts), len(service.usage_of(ended))) == (1, 1)
    assert "TooManyCalls" not in service.log_text()


async def test_an_mcp_call_is_never_silent_for_the_proxys_timeout(service, proxy):
    async def run(mode):
        token = service.client.mcp_token(user_id=mode, thread_id="t")
        async with over_http(SimpleNamespace(url=f"{proxy.url}/brief"), token, mode=mode) as mcp:
            command = "echo once >> count; sleep 5.5; cat count"
            return (await call(mcp, "execute_command", command=command))["stdout"]

    assert await at_once(run("legacy"), run("auto")) == ["once\n"] * 2


@pytest.mark.parametrize("location", ["down", "hung"])
def test_a_service_that_is_down_is_not_waited_for_until_the_commands_timeout(
    service, proxy, through, location
):
    env = service.create(location)
    with pytest.raises(errors.ComputeUnavailable, match=r"\(50[24]\)"):
        through(location, 0.3).execute_command(env, "true", timeout_seconds=3600)
    assert (
        1 <= proxy.log.read_text().count(f"/{location}/tools/") <= (1 if location == "hung" else 6)
    )


@pytest.mark.parametrize("size", [2**20, 20 * 2**20], ids=["in JSON", "streamed"])
def test_the_proxys_limit_on_bodies_is_named(service, through, size):
    with pytest.raises(errors.PayloadTooLarge, match=r"a proxy .* client_max_body_size"):
        through("patient").upload_file(service.create(), "/workspace/large", bytes(size))


def test_a_ticket_passes_the_location_for_browsers(service, proxy, through):
    client, env = service.client, service.create("browser")
    terminal_id = client.open_terminal(env, "cat").terminal_id
    ticket = client.terminal_ticket(env, terminal_id, service_url=proxy.url)
    with connect_ws(ticket.url.replace("ws", "http", 1)) as socket:
        socket.send_text(ticket.request)
        assert socket.receive_json(60)["type"] == "ready"
    with pytest.raises(errors.ExecServiceError, match="must pass on the Upgrade"):
        with through("patient").connect_terminal(env, terminal_id):
            pass
    client.destroy_environment(env)


async def test_the_documented_block_carries_everything(service, proxy):
    url, trusted = proxy.documented, ssl.create_default_context(cafile=proxy.certificate)
    with SyncComputeClient(url, service.secret, service.admin_token, verify=trusted) as client:
        env = client.create_environment(user_id="doc", thread_id="t")
        for content in (os.urandom(2**20), os.urandom(5 * 2**20)):
            client.upload_file(env, "/workspace/large", content)
            assert client.download_file(env, "/workspace/large") == content
        assert "".join(part.stdout for part in client.stream_command(env, "echo hi")) == "hi\n"
        assert client.check_poll_available()
        with Remote(client, env) as user:
            assert "through-42" in user.run("echo through-$((6*7))")
        token = client.mcp_token(user_id="doc", thread_id="t")
    async with over_http(SimpleNamespace(url=url), token, trusted) as mcp:
        assert (await call(mcp, "execute_command", command="echo hi"))["stdout"] == "hi\n"
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
    upgrade["Sec-WebSocket-Key"] = "MDEyMzQ1Njc4OWFiY2RlZg=="
    async with httpx.AsyncClient(verify=trusted, follow_redirects=True) as http:
        assert (await http.get(f"{url}/console")).status_code == 200
        # Only a request that arrives as a WebSocket is refused by this route.
        assert (await http.get(f"{url}/health", headers=upgrade)).status_code == 404
    assert '"exec-service-client python-httpx/' in proxy.log.read_text()


def test_a_client_reaches_the_service_through_the_environments_proxy(service, monkeypatch):
    url = service.url.replace("127.0.0.1", "exec.test")
    with squid({"exec.test": "127.0.0.1"}) as forward:
        monkeypatch.setenv("http_proxy", forward.replace("//", "//ada:secret@"))
        monkeypatch.setenv("no_proxy", "other.test")
        with SyncComputeClient(url, service.secret, retry_seconds=0) as client:
            env = client.create_environment(user_id="far", thread_id="t")
            client.upload_file(env, "/workspace/large", bytes(2**21))
            assert client.execute_command(env, "wc -c < large").stdout == f"{2**21}\n"
    with SyncComputeClient(url, service.secret, retry_seconds=0) as client:
        with pytest.raises(
            errors.ComputeUnavailable, match=r"through the proxy 127\.0\.0\.1:\d+\)"
        ):
            client.list_commands(env)
