"""What Podman is asked on hosts that the tests do not run on, and while it is slow."""

import json
import os
import socketserver
import threading
import time
from http.server import BaseHTTPRequestHandler

import pytest
import trio

from gateway_client.contract.errors import BackendUnavailable
from runtime.backends.base import Resources, SandboxSpec
from runtime.backends.local import podman, podman_api, security_modules, shared_files
from runtime.backends.local.folder import SandboxFolder
from runtime.backends.local.podman_service import prefer_overlay

SPEC = SandboxSpec("env_1", "image", Resources(1, 2**30, 100, 2**31))


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        server, status, answer = self.server, 200, {"Id": "1", "State": {"Pid": 7}}
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if server.failing and server.failing[0] in self.path:
            status, answer = 500, {"message": f"{server.failing.pop(0)} failed"}
        elif self.path.endswith("/info"):
            answer = {"host": server.host}
        elif "/images/absent/" in self.path or "/archive" in self.path:
            status = 404
        elif "/images/" in self.path:
            answer = {"Id": server.image_id}
        elif self.path.endswith("/create"):
            # The one without a user namespace only has its files read.
            server.created += [spec] if "userns" in (spec := json.loads(body)) else []
            if server.image_id not in server.copied:
                server.may_finish_copy.wait()
                server.copied.add(server.image_id)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST = do_DELETE = answer  # noqa: N815

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path_factory, monkeypatch):
    async def install(folder):
        (folder / "copy").mkdir(parents=True)
        return folder / "copy"

    monkeypatch.setattr(shared_files.interpreter, "install", install)
    path = tmp_path_factory.mktemp("podman") / "s"
    with socketserver.ThreadingUnixStreamServer(str(path), Handler) as fake:
        security = {"rootless": True, "apparmorEnabled": False}
        fake.host = {"security": security, "ociRuntime": {"name": "crun"}}
        fake.image_id, fake.created, fake.copied = "first", [], set()
        fake.failing, fake.may_finish_copy = [], threading.Event()
        fake.may_finish_copy.set()
        fake.engine = podman.PodmanEngine(path, "instance", "image", path.with_name("cache"))
        monkeypatch.setattr(os, "geteuid", lambda: int(security["rootless"]))
        threading.Thread(target=fake.serve_forever, args=[0.01]).start()
        yield fake
        fake.may_finish_copy.set()
        fake.shutdown()


async def launch(server, folder):
    image = await server.engine.find_image(SPEC.image)
    return await server.engine.launch(SPEC, folder, image, to_collect=False)


async def test_each_version_of_an_image_is_prepared_once(server, tmp_path):
    for server.image_id in ("first", "first", "second"):
        await server.engine.prepare_images(["absent", "image"])
    assert [each["image"] for each in server.created] == ["first", "second"]
    await launch(server, SandboxFolder(tmp_path, None))
    _, prepared, launched = server.created
    assert (launched["name"], launched["userns"]) == ("exec-env_1", prepared["userns"])


async def test_a_start_outlasts_the_deletion_of_a_related_image(server, tmp_path):
    server.failing = ["/images/", "/images/", "/create"]
    assert await launch(server, SandboxFolder(tmp_path, None)) == ("1", 7)
    assert server.failing == []
    server.failing = ["/images/"] * 4
    with pytest.raises(BackendUnavailable, match="/images/ failed"):
        await server.engine.image_id("image")


async def test_a_start_outlasts_the_timeout_while_its_image_is_copied(
    server, tmp_path, monkeypatch
):
    def finish_after_the_timeout():
        time.sleep(0.3)
        monkeypatch.setattr(podman_api, "_TIMEOUT_SECONDS", 60)
        server.may_finish_copy.set()

    await server.engine.check()
    server.may_finish_copy.clear()
    inspect = server.engine.find_image

    async def then_shorten_the_timeout(image):
        found = await inspect(image)
        monkeypatch.setattr(podman_api, "_TIMEOUT_SECONDS", 0.05)
        threading.Thread(target=finish_after_the_timeout).start()
        return found

    monkeypatch.setattr(server.engine, "find_image", then_shorten_the_timeout)
    assert await launch(server, SandboxFolder(tmp_path, None)) == ("1", 7)


@pytest.mark.parametrize(("runtime", "profile"), [("crun", "unconfined"), ("runc", None)])
async def test_apparmor_is_off_only_where_it_would_deny_signals(
    server, tmp_path, monkeypatch, runtime, profile
):
    server.host["security"].update(rootless=False, apparmorEnabled=True)
    server.host["ociRuntime"]["name"] = runtime
    monkeypatch.setattr(security_modules, "_CRUN_PROFILE", tmp_path)
    await launch(server, SandboxFolder(tmp_path, 70000))
    assert [each.get("apparmor_profile") for each in server.created] == [profile]


async def test_the_operators_seccomp_profile_applies_without_x32(server, tmp_path):
    server.host["security"]["seccompProfilePath"] = str(own := tmp_path / "seccomp.json")
    for allowed in ("read", "write"):
        arches = {"architecture": "SCMP_ARCH_X86_64", "subArchitectures": ["SCMP_ARCH_X86"]}
        wanted = {"archMap": [arches], "syscalls": [{"names": [allowed]}]}
        own.write_text(json.dumps(wanted).replace('X86"]', 'X86", "SCMP_ARCH_X32"]'))
        await launch(server, SandboxFolder(tmp_path, None))
        given = trio.Path(server.created[-1]["seccomp_profile_path"])
        assert json.loads(await given.read_text()) == wanted


@pytest.mark.parametrize("own", [None, "config/containers/storage.conf", "data/containers/storage"])
def test_overlay_is_chosen_only_for_a_user_who_is_new_to_podman(tmp_path, monkeypatch, own):
    monkeypatch.setattr("runtime.backends.local.podman_service._SYSTEM_STORAGE_CONFIGS", ())
    monkeypatch.delenv("CONTAINERS_STORAGE_CONF", raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    if own:
        (tmp_path / own).parent.mkdir(parents=True)
        (tmp_path / own).touch()
    prefer_overlay()
    written = "".join(each.read_text() for each in tmp_path.rglob("storage.conf"))
    assert written == ("" if own else '[storage]\ndriver = "overlay"\n')
