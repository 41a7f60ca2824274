"""Tool calls over the WebSocket that the client keeps open."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from httpx_ws import HTTPXWSException, connect_ws

from gateway_client import SyncComputeClient
from gateway_client.contract.call_socket import MAX_REQUEST_BYTES, PATH, RequestHead, ResponseHead
from tests.harness.daemon import Daemon
from tests.harness.relay import Relay
from tests.harness.waiting import wait_for


@pytest.fixture
def socket(service):
    with httpx.Client(trust_env=False) as http, connect_ws(service.url + PATH, http) as opened:
        yield opened


def call(socket, tool, body):
    socket.send_bytes(RequestHead(f"/tools/{tool}", "").encode() + json.dumps(body).encode())
    head, content = ResponseHead.split(socket.receive_bytes(30))
    assert len(content) == head.length
    return head.status, json.loads(content)


def test_each_call_is_signed_and_none_can_be_replayed(service, socket):
    body = service.signed("list_environments")
    assert call(socket, "list_environments", body)[0] == 200
    assert service.http.post("/tools/list_environments", json=body).status_code == 401
    status, refusal = call(socket, "list_environments", body)
    assert (status, refusal["error"]) == (401, "auth_context.nonce: was already used")
    with pytest.raises(HTTPXWSException):
        socket.receive_bytes(30)


def test_a_stranger_cannot_keep_a_socket_with_calls_that_fail_before_their_signature(socket):
    assert call(socket, "absent", {})[0] == 404
    with pytest.raises(HTTPXWSException):
        socket.receive_bytes(30)


def test_a_call_has_nothing_of_the_user_who_called_before(service, socket):
    env = service.create().environment_id
    ask = {"tool": "get_environment_status", "environment_id": env}
    assert call(socket, ask["tool"], service.signed(**ask))[0] == 200
    status, refusal = call(socket, ask["tool"], service.signed(auth={"user_id": "bo"}, **ask))
    assert (status, refusal["code"]) == (403, "NotOwner")
    wait_for(lambda: refusal["request_id"] in service.log_text(), "its log line")
    [line] = [each for each in service.log_lines() if each["request_id"] == refusal["request_id"]]
    assert (line["user_id"], line["environment_id"]) == ("bo", None)


@pytest.mark.parametrize(
    "message",
    [b"", b"no head", b"/admin/shutdown x\n{}", b"/tools/x y\n" + bytes(MAX_REQUEST_BYTES)],
    ids=["empty", "no head", "no tool", "too long"],
)
def test_anything_but_a_tool_call_closes_the_socket(socket, message):
    socket.send_bytes(message)
    with pytest.raises(HTTPXWSException):
        socket.receive_bytes(30)


@pytest.mark.parametrize("refused", [None, b"Upgrade: websocket"])
def test_large_and_small_calls_work_whether_or_not_a_proxy_allows_it(service, refused):
    env, text = service.create(), "é" * 300_000
    with Relay(service.url) as relay, SyncComputeClient(relay.url, service.secret) as client:
        relay.refuse_requests_with = refused
        for _ in range(2):
            assert client.execute_command(env, "cat; echo", stdin=text).stdout == f"{text}\n"
            assert len(client.execute_command(env, "seq 100000").stdout) == 588_895
        # One for the socket or its refusal, and one for HTTP.
        assert relay.connections == 2
        relay.refuse_requests_with = b"POST /tools/"
        if not refused:
            assert client.execute_command(env, "echo hi").stdout == "hi\n"


def test_threads_get_their_own_answers(service):
    env, together = service.create(), threading.Barrier(8)

    def echo(number):
        together.wait()
        return service.client.execute_command(env, f"echo {number}").stdout

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(echo, range(40))) == [f"{number}\n" for number in range(40)]


def test_a_stop_waits_for_a_call_but_not_for_an_idle_socket():
    with Daemon(settings={"server.drain_seconds": 600}) as daemon, ThreadPoolExecutor() as pool:
        env = daemon.create()
        wait = "touch began; until [ -e go ]; do sleep 0.01; done; echo done"
        running = pool.submit(daemon.client.execute_command, env, wait)
        wait_for(lambda: daemon.has_file(env.environment_id, "/workspace/began"), "the command")
        daemon.client.get_environment_status(env)
        daemon.process.send_signal(signal.SIGTERM)
        wait_for(lambda: not daemon.client.check_health(), "the stop")
        daemon.make_file(env.environment_id, "/workspace/go")
        assert running.result().stdout == "done\n"
        assert daemon.process.wait(30) == 0
        daemon.start()
        assert daemon.client.execute_command(env, "echo back").stdout == "back\n"
