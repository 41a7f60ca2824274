"""What a proxy in front of the service may make of an answer."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from gateway_client import ComputeClient, EnvironmentRef, Run, SyncComputeClient, errors
from gateway_client.client.transport.connections import proxy_for
from gateway_client.client.transport.io import BlockingIo

BODY = b'{"workdirs": []}'
SIZED = b"HTTP/1.1 200 OK\r\nContent-Length: 16\r\nConnection: close\r\n\r\n" + BODY


def later(status, seconds):
    return b"HTTP/1.1 %d No\r\nRetry-After: %b\r\nConnection: close\r\n\r\n" % (status, seconds)


@pytest.fixture
def pauses(monkeypatch):
    async def note(_, seconds):
        noted.append(seconds)

    monkeypatch.setattr(BlockingIo, "sleep", note)
    return (noted := [])


def next_call(listener):
    """Refuse WebSockets, and return the connection of a request that has been read whole.

    Closing with a part of it unread would reset the connection.
    """
    connection = listener.accept()[0]
    while (part := connection.recv(2**16)) and not part.endswith(b"}"):
        if b"Upgrade: websocket" in part:
            with connection:
                connection.sendall(b"HTTP/1.0 404 No\r\n\r\n")
            connection = listener.accept()[0]
    return connection


@contextlib.contextmanager
def serving(*answers):
    def serve():
        for answer in answers:
            with next_call(listener) as connection:
                connection.sendall(answer)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def call(*answers, retry_seconds=0):
    with serving(*answers) as url:
        with SyncComputeClient(url, "secret", retry_seconds=retry_seconds) as client:
            return client.list_workdirs(user_id="ada").workdirs


@pytest.mark.parametrize(
    "answer",
    [
        b"HTTP/1.0 200 OK\r\n\r\n" + BODY,
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n10\r\n" + BODY + b"\r\n0\r\n\r\n",
        b"HTTP/1.1 103 Early Hints\r\n\r\n" + SIZED,
    ],
    ids=["until the end", "in chunks", "after a hint"],
)
def test_every_framing_is_read(answer):
    assert call(answer) == []


@pytest.mark.parametrize("answer", [b"", SIZED[:20], SIZED[:-1], b"SSH-2.0\r\n"], ids=range(4))
def test_an_answer_that_is_cut_or_foreign_is_an_outage(answer):
    with pytest.raises(errors.ComputeUnavailable):
        call(answer)


def test_retry_after_is_waited_for_unless_it_is_past_retry_seconds(pauses):
    assert (
        call(later(429, b"3"), later(503, b"5"), later(503, b"soon"), SIZED, retry_seconds=60) == []
    )
    assert [int(each) for each in pauses] == [3, 5, 0]
    with pytest.raises(errors.ExecServiceError) as refusal:
        call(later(429, b"90"), retry_seconds=60)
    assert (refusal.value.retry_after, len(pauses)) == (90, 3)


@pytest.mark.parametrize("caller", ["threads", "asyncio", "trio"])
def test_no_call_waits_for_another_to_free_a_connection(caller):
    count, answers = 150, []

    def answer_once_all_have_come():
        for connection in [next_call(listener) for _ in range(count)]:
            with connection:
                connection.sendall(SIZED)

    async def call_together():
        async def one():
            answers.append(await client.list_workdirs(user_id="ada"))

        async with ComputeClient(url, "secret") as client, anyio.create_task_group() as group:
            for _ in range(count):
                group.start_soon(one)

    with socket.create_server(("127.0.0.1", 0), backlog=count) as listener:
        threading.Thread(target=answer_once_all_have_come, daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        if caller == "threads":
            with SyncComputeClient(url, "secret") as client, ThreadPoolExecutor(count) as pool:
                answers += pool.map(lambda _: client.list_workdirs(user_id="ada"), range(count))
        else:
            anyio.run(call_together, backend=caller)
    assert [each.workdirs for each in answers] == [[]] * count


def test_a_service_on_loopback_is_not_called_through_the_environments_proxy(monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "")
    assert call(SIZED) == []


@pytest.mark.parametrize(
    ("url", "variables", "expected"),
    [
        ("http://exec.test", {"HTTP_PROXY": "p.test:3128"}, "http://p.test:3128"),
        ("https://exec.test", {"HTTP_PROXY": "http://p.test"}, None),
        ("https://exec.test", {"https_proxy": "http://p", "ALL_PROXY": "http://a"}, "http://p"),
        ("https://exec.test", {"ALL_PROXY": "http://a"}, "http://a"),
        ("http://a.exec.test", {"HTTP_PROXY": "http://p", "NO_PROXY": "x, exec.test"}, None),
        ("http://myexec.test", {"HTTP_PROXY": "http://p", "NO_PROXY": "exec.test"}, "http://p"),
        ("http://exec.test:9020", {"HTTP_PROXY": "http://p", "NO_PROXY": "exec.test:9020"}, None),
        ("http://[fd00::1]:9020", {"HTTP_PROXY": "http://p", "NO_PROXY": "fd00::1"}, None),
        ("http://exec.test", {"HTTP_PROXY": "http://p", "NO_PROXY": "*"}, None),
        ("http://localhost:9020", {"ALL_PROXY": "ftp://p"}, None),
        ("http://[::1]:9020", {"HTTP_PROXY": "http://p"}, None),
    ],
)
def test_the_proxy_is_chosen_from_the_environment(monkeypatch, url, variables, expected):
    monkeypatch.setattr("os.environ", variables)
    assert proxy_for(url) == expected


def test_an_unusable_proxy_is_named_without_its_password(monkeypatch):
    monkeypatch.setattr("os.environ", {"HTTPS_PROXY": "ftp://ada:hunter2@p.test"})
    with pytest.raises(ValueError, match="HTTPS_PROXY must be") as refusal:
        SyncComputeClient("https://exec.test", "secret")
    assert "hunter2" not in str(refusal.value)


def test_a_token_cannot_add_a_header():
    with pytest.raises(errors.InvalidRequest, match="control character"):
        SyncComputeClient("http://127.0.0.1:1", "secret", "x\r\nEvil: 1").list_pending_usage()


def test_blanks_around_a_token_are_not_sent():
    answer = b'HTTP/1.0 200 OK\r\n\r\n{"records": [], "next_after_id": null}'
    with serving(answer) as url, SyncComputeClient(url, "s", " token ", retry_seconds=0) as client:
        assert client.list_pending_usage().records == []


def test_a_timeout_past_what_a_socket_takes_reaches_the_service():
    body = b'{"error": "too long", "code": "InvalidRequest", "request_id": ""}'
    answer = b"HTTP/1.0 400 No\r\n\r\n" + body
    with serving(answer) as url, SyncComputeClient(url, "secret") as client:
        with pytest.raises(errors.InvalidRequest, match="too long"):
            client.execute_command(EnvironmentRef("env", "ada", "t"), "true", timeout_seconds=1e10)


@pytest.mark.parametrize("name", ["workdir", "options"])
def test_an_unknown_option_is_refused_and_not_dropped(name):
    client, run = SyncComputeClient("http://127.0.0.1:1", "secret"), Run("env", "ada", "t", "run")
    for method in (client.execute_command, client.start_command):
        with pytest.raises(errors.InvalidRequest, match=f"{name}: is not a known name"):
            method(run, "true", **{name: "/tmp"})
    with pytest.raises(errors.InvalidRequest, match=f"{name}: is not a known name"):
        client.end_run(run, **{name: "/tmp"})
