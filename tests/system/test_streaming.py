import base64
import hashlib
import json
import os
import select
import signal
import socket
import time
from urllib.parse import urlsplit

import anyio
import pytest

from gateway_client import ComputeClient, SyncComputeClient, errors
from tests.harness.daemon import memory_of, reset_peak_memory
from tests.harness.relay import Relay
from tests.harness.requests import refusal
from tests.harness.waiting import wait_for

MIB, GIB = 2**20, 2**30
UPLOAD, DOWNLOAD = "/streams/upload_file", "/streams/download_file"


@pytest.fixture
def env(service):
    env = service.create()
    service.client.write_file(env, "/workspace/f", "old")
    return env


@pytest.fixture
def contents(service, env):
    folder = service.sandbox_folder(env.environment_id) / "workspace"
    return lambda: sorted(os.listdir(folder))


@pytest.fixture
def signed(service, env):
    def sign(path, auth=None, **fields):
        place = {"environment_id": env.environment_id, "remote_path": "/workspace/f"}
        return service.signed(path, auth, **place | fields)

    return sign


@pytest.fixture
def header_for(signed):
    def header(content, auth=None, **fields):
        honest = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        body = json.dumps(signed(UPLOAD, auth, **honest | fields))
        return {"X-Signed-Request": base64.b64encode(body.encode()).decode()}

    return header


def begin(service, path, headers, length):
    connection = socket.create_connection(("127.0.0.1", urlsplit(service.url).port), timeout=30)
    lines = [f"POST {path} HTTP/1.1", "Host: x", f"Content-Length: {length}"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    connection.sendall("\r\n".join([*lines, "", ""]).encode())
    return connection


def test_only_the_signed_content_is_written(service, env, header_for, contents):
    content = os.urandom(3 * MIB)
    for sent in (content[:-1] + bytes([content[-1] ^ 1]), content[:-1], content + b"x"):
        answer = service.http.post(UPLOAD, headers=header_for(content), content=sent)
        assert refusal(answer)[1] == "ChecksumMismatch"
    assert (contents(), service.client.read_file(env, "/workspace/f").content) == (["f"], "old")

    headers = header_for(content)
    assert service.http.post(UPLOAD, headers=headers, content=iter([content])).is_success
    assert "nonce" in refusal(service.http.post(UPLOAD, headers=headers, content=content))[2]


def test_a_refusal_waits_until_the_temporary_file_is_gone(service, env, header_for, contents):
    with begin(service, UPLOAD, header_for(b"ab"), 2) as connection:
        connection.sendall(b"a")
        wait_for(lambda: len(contents()) == 2, "the temporary file")
        service.signal_agent(env.environment_id, signal.SIGSTOP)
        try:
            connection.sendall(b"x")
            assert not select.select([connection], [], [], 0.3)[0]
        finally:
            service.signal_agent(env.environment_id, signal.SIGCONT)
        assert connection.recv(12) == b"HTTP/1.1 400"
        assert contents() == ["f"]


def test_streams_need_their_own_signature_and_the_owner(service, env, signed, header_for):
    for headers in ({}, {"X-Signed-Request": "?"}, {"X-Signed-Request": "e30="}):
        assert service.http.post(UPLOAD, headers=headers, content=b"x").status_code == 401
    assert service.http.post(DOWNLOAD, json=signed("download_file")).status_code == 401
    bob = {"user_id": "bob"}
    assert service.http.post(UPLOAD, headers=header_for(b"x", bob), content=b"x").status_code == 403
    assert service.http.post(DOWNLOAD, json=signed(DOWNLOAD, bob)).status_code == 403
    assert service.http.post(DOWNLOAD, json=signed(DOWNLOAD)).content == b"old"


def test_a_file_past_the_limit_is_refused_before_it_is_sent(service, env, header_for):
    with begin(service, UPLOAD, header_for(b"", size=GIB + 1), GIB + 1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    service.client.execute_command(env, f"truncate -s {GIB + 1} f")
    with pytest.raises(errors.FileTooLarge):
        service.client.download_file(env, "/workspace/f")


def test_an_upload_that_is_cut_off_leaves_nothing(service, env, header_for, contents):
    with begin(service, UPLOAD, header_for(bytes(8 * MIB)), 8 * MIB) as connection:
        connection.sendall(bytes(3 * MIB))
        wait_for(lambda: len(contents()) == 2, "the temporary file")
    wait_for(lambda: contents() == ["f"], "the temporary file to go")
    assert service.client.read_file(env, "/workspace/f").content == "old"


def test_an_unfinished_upload_is_no_artifact(service, env, header_for, contents):
    with begin(service, UPLOAD, header_for(bytes(8 * MIB)), 8 * MIB) as connection:
        connection.sendall(bytes(3 * MIB))
        wait_for(lambda: len(contents()) == 2, "the temporary file")
        ended = service.client.destroy_environment(env)
    assert [each.logical_path for each in ended.artifacts] == ["/workspace/f"]


def test_a_repeated_upload_does_not_undo_later_work(service, env):
    with Relay(service.url) as relay, SyncComputeClient(relay.url, service.secret) as client:
        relay.replies_to_lose = 1
        client.upload_file(env, "/workspace/f", bytes(2 * MIB), idempotency_key="k")
        client.execute_command(env, "echo later > f")
        client.upload_file(env, "/workspace/f", bytes(2 * MIB), idempotency_key="k")
        relay.replies_to_lose = 1
        assert client.download_file(env, "/workspace/f", max_bytes=10) == b"later\n"


def test_a_reader_that_stalls_holds_up_nobody_and_costs_no_memory(service, env, signed):
    service.client.execute_command(env, "truncate -s 300M f")
    reset_peak_memory(pid := service.process.pid)
    idle, body = memory_of(pid), json.dumps(signed(DOWNLOAD)).encode()
    with begin(service, DOWNLOAD, {}, len(body)) as connection:
        connection.sendall(body)
        assert connection.recv(12) == b"HTTP/1.1 200"
        time.sleep(1)
        assert service.client.execute_command(env, "echo hi").stdout == "hi\n"
        assert memory_of(pid) - idle < 50 * MIB


@pytest.mark.parametrize(("loop", "size"), [("asyncio", GIB), ("trio", 20 * MIB)])
def test_a_gibibyte_passes_through_in_flat_memory(service, tmp_path, loop, size):
    env = service.create()
    with (tmp_path / "in").open("wb") as file:
        file.seek(size - 3)
        file.write(b"end")
    processes = [os.getpid(), service.process.pid, service.agent_pid(env.environment_id)]
    # Only root may reset the agent's peak, so its start counts against it too.
    for pid in processes[:2]:
        reset_peak_memory(pid)
    idle = [memory_of(pid, "VmRSS") for pid in processes]

    async def main():
        async with ComputeClient(service.url, service.secret) as client:
            await client.upload_file(env, "/tmp/f", tmp_path / "in")
            await client.save_file(env, "/tmp/f", tmp_path / "out")

    anyio.run(main, backend=loop)
    with (tmp_path / "out").open("rb") as file:
        assert (file.seek(-3, os.SEEK_END), file.read()) == (size - 3, b"end")
    (tmp_path / "out").unlink()
    assert max(memory_of(pid) - was for pid, was in zip(processes, idle, strict=True)) < 100 * MIB
