"""Previews, as a program sees them. test_previews_in_a_browser.py has what needs a browser."""

import contextlib
import hashlib
import json
import random
import re
import secrets
import signal
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from typer.testing import CliRunner
from websockets.exceptions import ConnectionClosed, InvalidHandshake, InvalidStatus

from daemon.api.previews import proxy
from daemon.cli import app
from gateway_client import State, errors, routes
from scripts.reference import DOCS
from tests.harness.daemon import Daemon, memory_of, reset_peak_memory
from tests.harness.docs import python_examples
from tests.harness.installs import run
from tests.harness.mcp import call, over_http, refusal
from tests.harness.previews import cause, send_request, start_app, visitor, websocket
from tests.harness.proxies import make_certificate
from tests.harness.restores import back_up, restore
from tests.harness.waiting import free_port, wait_for

SETTINGS = {
    "previews.max_environment_connections": 101,
    "previews.max_user_connections": 102,
    "previews.max_connections": 103,
    "previews.max_per_environment": 5,
    "throttle.user_calls_in_flight": 8,
    "logging.level": "debug",
    "warm_pools.enabled": False,
}


@pytest.fixture(scope="module")
def shared_daemon():
    with Daemon(settings=SETTINGS) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def env(shared_daemon):
    """Not ada's, so that it outlasts each test."""
    return shared_daemon.create("grace")


@pytest.fixture(scope="module")
def port(shared_daemon, env):
    return start_app(shared_daemon.client, env)


@pytest.fixture
def preview(service, env, port):
    yield service.client.expose_port(env, port)
    for each in service.client.list_previews(env).previews:
        service.client.revoke_preview(env, each.preview_id)


@pytest.fixture
def http(preview):
    with visitor(preview) as client:
        yield client


def cause_at(preview, **options):
    with visitor(preview, **options) as http:
        return cause(http.get("/"))


def open_connections(service):
    metrics = service.http.get("/metrics").text
    return float(re.search(r"^exec_service_preview_connections (.*)", metrics, re.MULTILINE)[1])


def test_a_program_enters_by_url_cookie_or_header_and_the_token_stays_outside(
    service, env, preview
):
    assert re.fullmatch(r"http://\d+-[0-9a-f]{32}\.localhost:\d+", preview.origin)
    other = service.client.expose_port(env, preview.port)
    with visitor(preview, with_token=False) as http:
        assert cause(http.get("/")) == (401, "no_token")
        for wrong in (other.token, "", "%C3%A9"):
            assert cause(http.get(f"/?exec_preview_token={wrong}")) == (401, "no_token")
        target = f"/a%2Fb//c?x=%20+&exec_preview_token={preview.token}&y"
        assert http.post(target).json()["target"] == "/a%2Fb//c?x=%20+&y"
        assert "cookie" not in http.get("/x", headers={"Referer": preview.url}).json()["headers"]
        shadowed = f"exec-preview=planted; a=1; exec-preview={preview.token}; b=2"
        seen = http.get("/x", headers={"Cookie": shadowed}).json()
        assert seen["headers"]["cookie"] == "a=1; b=2"
    assert run("curl", "-sf", "--noproxy", "*", preview.url) == "<h1>The app</h1>"
    assert cause_at(preview) == (200, None)

    audit = service.client.admin(routes.AUDIT_LOG).model_dump_json()
    assert preview.preview_id in audit
    told = audit + service.log_text() + service.client.read_file(env, "/workspace/heads").content
    stored = b"".join(map(bytes, _files_of_the_database(service)))
    assert preview.token not in told
    assert preview.preview_id.encode() in stored
    assert preview.token.encode() not in stored


def _files_of_the_database(service):
    data = service.folder / "data"
    paths = [*data.glob("exec_service.db*"), *data.glob("exec_service.records/env_*")]
    return [path.read_bytes() for path in paths if path.is_file()]


@pytest.mark.parametrize(
    ("method", "headers", "status"),
    [
        ("POST", {"Sec-Fetch-Site": "same-origin", "Origin": "null"}, 200),
        ("GET", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
        ("POST", {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "document"}, 403),
        ("GET", {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"}, 403),
        ("GET", {"Origin": "http://1-sibling.localhost"}, 403),
        ("GET", {"Sec-Fetch-Site": "same-origin", "Service-Worker": "script"}, 403),
    ],
)
def test_the_cookie_counts_only_for_the_previews_own_page(preview, method, headers, status):
    with visitor(preview, with_token=False) as http:
        http.get(preview.url)
        assert http.request(method, "/x", headers=headers).status_code == status


def test_the_server_sees_a_local_visitor_unless_the_host_is_kept(service, env, preview, http):
    own = {"Origin": preview.origin, "Referer": f"{preview.origin}/page", "Range": "bytes=1-2"}
    dropped = {"X-Forwarded-For": "192.0.2.1", "Connection": "hop", "Hop": "1"}
    seen, local = (
        http.get("/x", headers=own | dropped).json()["headers"],
        f"localhost:{preview.port}",
    )
    assert (seen["host"], seen["origin"]) == (local, f"http://{local}")
    assert (seen["referer"], seen["range"]) == (f"http://{local}/page", "bytes=1-2")
    assert not {"x-forwarded-for", "x-forwarded-host", "hop", "x-preview-token"} & seen.keys()
    foreign = {"Origin": f"{preview.origin}0"}
    assert http.get("/x", headers=foreign).json()["headers"]["origin"] == foreign["Origin"]

    kept = service.client.expose_port(env, preview.port, public=True, rewrite_host=False)
    with visitor(kept) as public:
        seen = public.get("/x", headers={"Origin": kept.origin}).json()["headers"]
    assert (kept.token, kept.url) == (None, f"{kept.origin}/")
    assert f"{seen['x-forwarded-proto']}://{seen['host']}" == seen["origin"] == kept.origin


def test_redirects_and_cookies_stay_with_the_preview(preview, http):
    def answered(*headers, status=302):
        return http.get("/headers", params=[("status", status), *headers])

    for host in ("localhost", "127.0.0.1", "[::1]", "0.0.0.0"):
        redirect = answered(("Location", f"http://{host}:{preview.port}/next?a=1"))
        assert redirect.headers["location"] == f"{preview.origin}/next?a=1"
    for unchanged in ("/next", "http://localhost:1/", f"http://localhost:{preview.port}@a.test/"):
        assert answered(("Location", unchanged)).headers["location"] == unchanged

    cookies = ("a=1; Path=/", "b=2; dOmain = localhost; HttpOnly", "exec-preview=mine")
    hostile = [(name, "x") for name in ("Clear-Site-Data", "X-Accel-Redirect", "NEL")]
    answer = answered(*(("Set-Cookie", each) for each in cookies), *hostile, status=206)
    assert answer.headers.get_list("set-cookie") == ["a=1; Path=/", "b=2; HttpOnly"]
    assert not [name for name, _ in hostile if name in answer.headers]
    assert (answer.status_code, answer.headers["cache-control"]) == (206, "private")
    assert (http.head("/").headers["content-length"], answered(status=304).content) == ("16", b"")


def test_uploads_and_events_are_streamed(service, env, preview, http):
    block, pid = random.Random(1).randbytes(2**20), service.process.pid
    reset_peak_memory(pid)
    before = memory_of(pid)
    uploaded = http.put("/x", content=(block for _ in range(64))).json()
    assert uploaded["sha256"] == hashlib.sha256(block * 64).hexdigest()
    assert memory_of(pid) - before < 32 * 2**20
    assert http.put("/headers?status=413", content=block * 8).status_code == 413

    length = f"Content-Length: {16 * len(block)}\r\nConnection: close\r\n"
    with send_request(preview, "PUT /echo HTTP/1.1", length) as raw, ThreadPoolExecutor() as pool:
        pool.submit(raw.sendall, block * 16)
        assert raw.makefile("rb").read().endswith(block * 16)

    with http.stream("GET", "/events") as events:
        lines = events.iter_lines()
        assert (next(lines), next(lines)) == ("data: 0", "")
        service.client.execute_command(env, "echo 'data: 1' >> events")
        assert next(lines) == "data: 1"
    wait_for(lambda: not open_connections(service), "the visitor's leaving to be noticed")


def test_websockets_keep_their_subprotocol_size_and_close_codes(service, env, preview):
    large = random.Random(1).randbytes(20 * 2**20)
    with websocket(preview, subprotocols=["a", "b"], compression=None) as socket:
        socket.send(large)
        assert socket.recv(60) == large
        assert socket.subprotocol == "b"
        socket.close(4002, "done")
    assert service.client.read_file(env, "/workspace/closed").content.endswith("4002 done")
    with websocket(preview) as socket, pytest.raises(ConnectionClosed, match=r"4001.*asked to"):
        socket.send("close")
        socket.recv(60)

    sibling = {"Cookie": f"exec-preview={preview.token}", "Origin": "http://1-sibling.localhost"}
    for status, options in [
        (401, {"additional_headers": {}}),
        (403, {"additional_headers": sibling}),
        (404, {"path": "/headers?status=404"}),
    ]:
        with pytest.raises(InvalidStatus, match=str(status)), websocket(preview, **options):
            pass


@pytest.mark.parametrize(
    "response",
    [
        b"",
        b"<script>alert(1)</script>\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nLong: " + b"x" * 2**17 + b"\r\n\r\n",
        b"HTTP/1.1 200 OK\r\n" + b"a: b\r\n" * 1000 + b"\r\n",
        b"HTTP/1.1 102 Wait\r\n\r\n" * 4000 + b"HTTP/1.1 200 OK\r\n\r\n",
        b"HTTP/1.1 101 Unasked\r\nUpgrade: websocket\r\n\r\n",
    ],
    ids=["nothing", "markup", "long head", "many headers", "many 1xx", "101"],
)
def test_a_server_that_breaks_the_protocol_gets_a_page(http, response):
    answer = http.post("/raw", content=response)
    assert cause(answer) == (502, "unreachable")
    assert "no valid HTTP response" in answer.text
    assert "<script" not in answer.text


def test_a_cut_response_does_not_look_complete(preview, http):
    chunked = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n"
    for cut in (chunked, b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nab"):
        with pytest.raises(httpx.TransportError):
            http.post("/raw", content=cut)
    both = chunked.replace(b"OK\r\n", b"OK\r\nContent-Length: 1\r\n") + b"0\r\n\r\n"
    assert http.post("/raw", content=both).content == b"ab"
    with send_request(preview, "POST /raw HTTP/1.0", f"Content-Length: {len(chunked)}\r\n") as old:
        old.sendall(chunked)
        with pytest.raises(ConnectionResetError):
            old.makefile("rb").read()


@pytest.mark.parametrize("ending", ["revoked", "expired"])
def test_the_end_of_a_preview_cuts_its_connections_and_no_others(service, env, preview, ending):
    with contextlib.ExitStack() as stack:
        bystander = stack.enter_context(websocket(preview))
        # On a busy machine, a preview may expire before both connections are open.
        for lifetime in (2, 10, 50) if ending == "expired" else [None]:
            short = service.client.expose_port(env, preview.port, expires_in_seconds=lifetime)
            http = stack.enter_context(visitor(short))
            with contextlib.suppress(InvalidHandshake, ConnectionError, httpx.TransportError):
                events = stack.enter_context(http.stream("GET", "/events"))
                socket = stack.enter_context(websocket(short))
                break
        for _ in range(2 * (ending == "revoked")):
            service.client.revoke_preview(env, short.preview_id)
        with pytest.raises(httpx.TransportError):
            events.read()
        with pytest.raises(ConnectionClosed):
            socket.recv(60)
        wait_for(lambda: service.client.list_previews(env).previews == [preview], "its end")
        assert cause(http.get("/")) == (410, ending)
        bystander.send("still here")
        assert bystander.recv(60) == "still here"


def test_previews_are_bounded_and_a_repeat_makes_no_other(service, env, preview, http):
    client = service.client
    oldest = first = client.expose_port(env, 1, expires_in_seconds=10**8, idempotency_key="k")
    assert client.expose_port(env, 1, expires_in_seconds=10**8, idempotency_key="k") == first
    assert (first.expires_at - first.created_at).days == 30
    with pytest.raises(errors.IdempotencyKeyReused):
        client.expose_port(env, 2, idempotency_key="k")
    for _ in range(7):
        client.revoke_preview(env, first.preview_id)
        last, first = first, client.expose_port(env, 1)
    for _ in range(3):
        client.expose_port(env, 1)
    with pytest.raises(errors.TooManyPreviews, match="5 previews"):
        client.expose_port(env, 1)
    with pytest.raises(errors.PreviewNotFound):
        client.revoke_preview(service.create(), preview.preview_id)
    assert (cause_at(last), cause_at(first)) == ((410, "revoked"), (502, "unreachable"))
    assert cause_at(oldest) == (404, "not_found")
    for host in ("localhost", "1-unknown.localhost", f"a.{http.base_url.host}", "<b>"):
        assert cause(http.get("/", headers={"Host": host})) == (404, "not_found")
    with send_request(preview, "CONNECT localhost:1 HTTP/1.1") as raw:
        assert raw.recv(12) == b"HTTP/1.1 400"


def test_stalled_readers_delay_no_command_and_one_too_many_is_refused(service, env, preview):
    client, pid = service.client, service.process.pid
    others = [service.create(user) for user in ("grace", "ada")]
    same_user, other_user = (client.expose_port(e, start_app(client, e)) for e in others)
    reset_peak_memory(pid)
    before, agent_before = memory_of(pid), service.agent_memory(env.environment_id)
    with contextlib.ExitStack() as stack:
        for stalled, count, limit in [
            (preview, 101, "this environment have 101"),
            (same_user, 1, "this user have 102"),
            (other_user, 1, "the service have 103"),
        ]:
            for _ in range(count):
                reader = send_request(stalled, "GET /zeros?mebibytes=1000 HTTP/1.1")
                assert stack.enter_context(reader).recv(12) == b"HTTP/1.1 200"
            with visitor(stalled) as http:
                refused = http.get("/")
            assert (cause(refused), limit in refused.text) == ((429, "too_many"), True)
        assert client.execute_command(env, "seq 100000").stdout.endswith("100000\n")
        assert memory_of(pid) - before < 100 * 2**20
        assert service.agent_memory(env.environment_id) - agent_before < 50 * 2**20
    wait_for(lambda: not open_connections(service), "the connections to close")
    assert cause_at(preview) == (200, None)
    client.destroy_environment(others[0])


def test_visits_are_activity_and_an_idle_connection_is_not(service, env, preview, http):
    def last_active_at():
        return service.client.get_environment_status(env).last_active_at

    with websocket(preview, compression=None) as socket, http.stream("GET", "/events"):
        opened = last_active_at()
        time.sleep(0.01)
        socket.send('{"type":"ping"}')
        assert socket.recv(60)
        assert socket.ping().wait(60)
        assert cause_at(preview, with_token=False) == (401, "no_token")
        assert last_active_at() == opened
        socket.send("a message that is longer than a heartbeat")
        socket.recv(60)
        assert (used := last_active_at()) > opened
        http.get("/")
        assert last_active_at() > used


def test_a_visit_resumes_only_if_the_owner_asked_and_forks_and_ends_have_no_preview(service):
    client, env = service.client, service.create()
    plain = client.expose_port(env, start_app(client, env))
    resuming = client.expose_port(env, plain.port, resume_on_visit=True)
    [child] = client.fork_environment(env)
    assert client.list_previews(child).previews == []
    with visitor(plain) as http, http.stream("GET", "/events") as events:
        client.pause_environment(env)
        with pytest.raises(httpx.TransportError):
            events.read()
    assert cause_at(plain) == (503, "paused")
    assert cause_at(resuming, with_token=False) == (401, "no_token")
    with visitor(resuming) as http:
        assert cause(http.get("/", headers={"Sec-Fetch-Site": "same-origin"})) == (503, "paused")
    assert service.state_of(env) == State.PAUSED
    with ThreadPoolExecutor() as pool:
        # Bubblewrap has no freezer, so the server is gone.
        assert set(pool.map(cause_at, [resuming] * 4)) == {(502, "unreachable")}
    assert service.state_of(env) == State.RUNNING

    client.pause_environment(env, max_runtime_seconds=1)
    assert (cause_at(resuming), service.state_of(env)) == ((503, "paused"), State.PAUSED)
    client.destroy_environment(env)
    assert (cause_at(plain), client.list_previews(env).previews) == ((410, "ended"), [])
    with pytest.raises(errors.EnvironmentNotRunning):
        client.expose_port(env, 1)


async def test_a_model_gets_only_private_previews(service):
    token = service.client.mcp_token(user_id="ada", thread_id="t1")
    async with over_http(service, token) as model:
        [tool] = [each for each in (await model.list_tools()).tools if each.name == "expose_port"]
        made = await call(model, "expose_port", port=8000)
        [env] = service.client.list_environments(user_id="ada", thread_id="t1").environments
        for name in ("public", "resume_on_visit"):
            assert name not in tool.input_schema["properties"]
            assert f"Forbidden: {name}" in await refusal(
                model, "expose_port", port=1, **{name: True}
            )
            service.client.expose_port(env, 8000, **{name: True})
        listed = (await call(model, "list_previews"))["previews"]
        assert [each["url"] for each in listed] == [made["url"]]
        await call(model, "revoke_preview", preview_id=made["preview_id"])
        assert (await call(model, "list_previews"))["previews"] == []


def test_the_cli_and_the_guide(service, env, preview, monkeypatch, capsys):
    def cli(command, *arguments, status=0):
        words = ["preview", command, env.environment_id, *arguments, "--user", "grace"]
        ended = CliRunner().invoke(app, words, catch_exceptions=False)
        assert ended.exit_code == status, ended.output
        return ended.output if status else ended.stdout

    for name, value in service.client_variables.items():
        monkeypatch.setenv(name, value)
    url = cli("add", "8000", "--public", "--keep-host", "--ttl", "60").strip()
    _, made = json.loads(cli("list", "--json"))["previews"]
    assert (made["url"], made["public"], made["rewrite_host"]) == (url, True, False)
    assert "no such preview: nope\n" in cli("revoke", "nope", url, status=1)
    cli("revoke", made["preview_id"])
    assert (preview.url in cli("list"), url in cli("list")) == (True, False)
    exec("".join(python_examples(DOCS / "previews.md")), {})
    assert capsys.readouterr().out.endswith("200\n410 revoked\n")


def test_urls_outlast_restarts_and_a_restore_brings_none_back(service, env, preview):
    client = service.client
    revoked = client.expose_port(env, preview.port)
    backup = back_up(service)
    client.revoke_preview(env, revoked.preview_id)
    later = client.expose_port(env, preview.port)
    with send_request(preview, "GET /events HTTP/1.0") as old:
        assert old.recv(12) == b"HTTP/1.1 200"
        service.stop(signal.SIGKILL)
        with pytest.raises(ConnectionResetError):
            old.makefile("rb").read()
    restore(service, backup)
    assert client.list_previews(env).previews == [preview, later]
    causes = [cause_at(each) for each in (preview, later, revoked)]
    assert causes == [(200, None), (200, None), (410, "revoked")]


def shorten_stalls():
    proxy._STALL_SECONDS = 0.3


def test_a_stalled_upload_gives_its_connection_up_and_old_rows_go_with_their_environment():
    settings = {"warm_pools.enabled": False, "cleanup.retention_days": 10**-7}
    service = Daemon(settings=settings | {"cleanup.interval_seconds": 0.1})
    service.prepare = shorten_stalls
    with service:
        client, env = service.client, service.create()
        preview = client.expose_port(env, start_app(client, env))
        with send_request(preview, "PUT /x HTTP/1.1", "Content-Length: 1\r\n") as silent:
            assert silent.recv(1) == b""
        # This server never reads. If it has begun to answer in time, its response is cut.
        cut = contextlib.suppress(httpx.NetworkError, httpx.RemoteProtocolError)
        with visitor(preview) as http, cut:
            assert http.put("/events", content=[bytes(2**20)] * 64).status_code == 502
        wait_for(lambda: not open_connections(service), "the connections to close")

        client.destroy_environment(env)
        client.mark_usage_settled(usage_ids=[service.usage_of(env)[0].id])
        wait_for(lambda: cause_at(preview) == (404, "not_found"), "pruning")
        service.assert_no_traceback()


def test_the_operators_settings(tmp_path):
    certificate, key = make_certificate(tmp_path, "DNS:*.example.test")
    settings = {
        "warm_pools.enabled": False,
        "previews.port": (port := free_port()),
        "previews.public_url": f"https://*.Example.test:{port}/",
        "previews.tls": {"cert_file": str(certificate), "key_file": str(key)},
        "previews.max_connections": 1,
    }
    trust = ssl.create_default_context(cafile=certificate)
    with Daemon(settings=settings) as service:
        client, env = service.client, service.create()
        public = client.expose_port(env, start_app(client, env), public=True)
        assert public.origin.endswith(f".example.test:{port}")
        with websocket(public, ssl=trust) as secure, contextlib.ExitStack() as stack:
            address = ("127.0.0.1", port)
            idle = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(8)]
            assert cause_at(public, verify=trust) == (429, "too_many")
            assert idle[0].recv(1) == b""
            secure.send(message := secrets.token_hex())
            assert secure.recv(60) == message
            service.settings["previews.allow_public"] = False
            assert service.stop() == 0
        service.start()
        assert cause_at(public, verify=trust) == (410, "revoked")
        with pytest.raises(errors.InvalidRequest, match="allow_public"):
            client.expose_port(env, 1, public=True)
        service.settings["previews.enabled"] = False
        service.restart()
        with pytest.raises(errors.InvalidRequest, match=r"previews\.enabled"):
            client.expose_port(env, 1)
        with pytest.raises(httpx.ConnectError):
            cause_at(public)
        service.assert_no_traceback()
