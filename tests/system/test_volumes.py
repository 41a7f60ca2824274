"""The host bounds a sandbox's disk whatever its agent does, and loses no file over it."""

import contextlib
import hashlib
import os
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from gateway_client import State, errors
from runtime.agent import places
from runtime.backends.local.volume_service import VolumeClient
from tests.harness.daemon import Daemon, delete_folder, mounts_below, unmount_below
from tests.harness.installs import UNPRIVILEGED, Account, run
from tests.harness.waiting import wait_for

MIB = 2**20
SETTINGS = {"resource_classes.small": {"disk": "16Mi"}, "warm_pools.enabled": False}
# The agent's walk then runs out of descriptors before it reaches this folder.
BLIND_THE_AGENT = f"prlimit --pid 1 --nofile=50:; mkdir -p {'d/' * 55}; cd {'d/' * 55}"
# As systemd does, this passes the listener as descriptor 3.
ACTIVATE = 'exec 3<&0 </dev/null; LISTEN_FDS=1 exec "$@"'


def loop_devices_below(folder):
    found = []
    for name in Path("/sys/block").glob("loop*/loop/backing_file"):
        with contextlib.suppress(OSError):
            found.append(name.read_text())
    return [image for image in found if image.startswith(f"{folder}/")]


def stored(service, ended):
    objects = service.folder / "data/objects"
    return {each.logical_path: (objects / each.object_key).read_bytes() for each in ended.artifacts}


@contextlib.contextmanager
def agent_stopped(service, env, script):
    """Run `script` while the agent can do nothing. Yield the sandbox's /tmp."""
    wait = "until [ -e /tmp/go ]; do sleep .02; done"
    service.client.start_command(env, f"echo up; {wait}; {script}", wait_seconds=30)
    agent = os.pidfd_open(service.agent_pid(env.environment_id))
    signal.pidfd_send_signal(agent, signal.SIGSTOP)
    try:
        (tmp := service.sandbox_folder(env.environment_id) / "tmp").joinpath("go").touch()
        yield tmp
    finally:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(agent, signal.SIGCONT)
        os.close(agent)


@contextlib.contextmanager
def daemon_stopped(service):
    """Stop it as it waits for events, so that it never resumes with half of an old measurement."""
    process = service.process
    proc = Path(f"/proc/{process.pid}")

    def stop_if_waiting():
        process.send_signal(signal.SIGSTOP)
        wait_for(lambda: "State:\tT" in (proc / "status").read_text(), "the daemon to stop")
        # Its system call's number, and then the arguments.
        call = (proc / "syscall").read_text().split()
        with contextlib.suppress(OSError, IndexError):
            if os.readlink(proc / f"fd/{int(call[1], 16)}") == "anon_inode:[eventpoll]":
                return True
        process.send_signal(signal.SIGCONT)
        return False

    try:
        wait_for(stop_if_waiting, "the daemon to wait for events")
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def start_volume_service(listener, folder, **options):
    command = [Account().program, "volumes", "--dir", folder, "--user", UNPRIVILEGED]
    return subprocess.Popen(["sh", "-c", ACTIVATE, "-", *command], stdin=listener, **options)


@pytest.fixture(scope="module")
def volume_service():
    """Its socket, which anyone may open, and its folder."""
    (folder := Path(tempfile.mkdtemp(prefix="exec-volumes-"))).chmod(0o755)
    (folder / "volumes").mkdir(0o755)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "socket"))
        (folder / "socket").chmod(0o666)
        listener.listen()
        with start_volume_service(listener, folder / "volumes") as process:
            yield folder / "socket", folder / "volumes"
            process.terminate()
    delete_folder(folder)


@pytest.fixture(scope="module", params=["root", "rootless"])
def bounded(request):
    """A daemon that must enforce the limit, and the folder that holds its volumes."""
    settings = SETTINGS | {"local.accept_unenforced_limits": ["cpu", "memory"]}
    account = volumes = None
    if request.param == "rootless":
        # `installs.unprivileged` would end by resetting that user's Podman, which others may use.
        programs = request.getfixturevalue("installs").from_wheel
        run(programs / "python", "-Ic", "import daemon.cli.serve")
        account = Account(programs / "exec-service", UNPRIVILEGED)
        path, volumes = request.getfixturevalue("volume_service")
        settings["local.volume_socket"] = str(path)
    with Daemon(settings=settings, account=account) as daemon:
        yield daemon, volumes or daemon.folder
        daemon.assert_no_traceback()


@pytest.mark.root
@pytest.mark.parametrize(
    "fill",
    [
        "for n in $(seq 20); do head -c 4M /dev/zero > ~/fill$n || break; done",
        "cd; seq -f fill%g 20000 | xargs touch",
    ],
    ids=["bytes", "inodes"],
)
def test_a_sandbox_fills_only_its_own_volume_and_stays_usable(bounded, fill):
    service, volumes = bounded
    client, env, neighbour = service.client, service.create(), service.create("bob")
    client.write_file(env, "/workspace/result", "precious")
    script = f"printf %200s > /tmp/said; ({fill}) 2>&1 | tail -1 1<>/tmp/said"
    with agent_stopped(service, env, script) as tmp:
        said = tmp / "said"
        wait_for(lambda: said.exists() and "No space left" in said.read_text(), "a failed write")
        assert len(os.listdir(tmp.parent / "home")) < 5000
        assert all(each.stat().st_size < 28 * MIB for each in volumes.glob("**/volume.ext4"))
        written = client.execute_command(neighbour, "head -c 8M /dev/zero > f; touch {1..99}")
        assert (written.exit_code, written.stderr, written.notices) == (0, "", [])

    once = {"idempotency_key": "k"}
    assert "No space" in client.execute_command(env, "true", **once).notices[0]
    with pytest.raises(errors.NoSpace):
        client.write_file(env, "/workspace/more", "x")
    service.kill_agent(env.environment_id)
    assert stored(service, client.sync_outputs(env)) == {"/workspace/result": b"precious"}
    with pytest.raises(errors.OutcomeUnknown):
        client.execute_command(env, "true", **once)
    with pytest.raises(errors.SandboxRestarted):
        client.execute_command(env, "true")
    assert client.execute_command(env, "rm ~/fill*").exit_code == 0
    assert client.execute_command(env, "echo again > f; cat f").stdout == "again\n"

    for each in (env, neighbour):
        client.destroy_environment(each, persist_outputs=False)
    wait_for(lambda: not service.sandbox_folders(), "the sandboxes' removal")
    assert mounts_below(volumes) == list(volumes.glob("**/volume*")) == []
    wait_for(lambda: not loop_devices_below(volumes), "the loop devices' release")


@pytest.mark.root
def test_after_a_reboot_a_volume_is_mounted_again_and_never_taken_for_empty(bounded):
    service, volumes = bounded
    envs = [service.create(), service.create()]
    for env in envs:
        service.client.execute_command(env, "echo kept > f")
    service.stop(signal.SIGKILL)
    for env in envs:
        service.kill_agent(env.environment_id)
    unmount_below(volumes)
    [image] = volumes.glob(f"**/*{envs[1].environment_id}/volume.ext4")
    hidden = image.rename(image.with_name("hidden"))
    service.start()

    wait_for(lambda: service.state_of(envs[1]) == State.STOPPING_FAILED, "the failure to mount")
    hidden.rename(image)
    for env in envs:
        ended = service.client.destroy_environment(env)
        assert (stored(service, ended), ended.artifacts_lost) == (
            {"/workspace/f": b"kept\n"},
            False,
        )


@pytest.mark.root
def test_the_volume_service_takes_only_its_user_and_plain_names(volume_service):
    path, volumes = volume_service
    with pytest.raises(OSError, match="serves only the user"):
        VolumeClient(path, "instance").create("one", MIB)
    script = f"""
import os, pwd
from runtime.backends.local.volume_service import VolumeClient
os.setuid(pwd.getpwnam("{UNPRIVILEGED}").pw_uid)
for instance, name, size in (("i", "/../x", 2**20), (".", "", 2**20), ("i", "one", 1)):
    try:
        VolumeClient("{path}", instance).create(name, size)
    except OSError as error:
        print(str(error).split(":")[0])
"""
    python = Account().program.with_name("python")
    assert run(python, "-c", script).split() == ["name", "name", "quota_bytes"]
    assert [each for each in volumes.iterdir() if ".env_" not in each.name] == []


@pytest.mark.root
def test_the_volume_service_refuses_a_folder_that_others_can_write(tmp_path):
    tmp_path.chmod(0o777)
    with socket.socket(socket.AF_UNIX) as listener:
        process = start_volume_service(listener, tmp_path, stderr=subprocess.PIPE, text=True)
    assert "must belong to root" in process.communicate(timeout=60)[1]


def test_serve_says_why_it_has_no_volumes(tmp_path):
    settings = {"local.volume_socket": str(tmp_path / "absent")}
    service = Daemon(settings=settings | {"local.accept_unenforced_limits": ["cpu", "memory"]})
    with contextlib.closing(service):
        assert service.launch().wait(60) != 0
        assert "no volume service answers" in service.log_text()
        assert "exec-service-volumes.socket" in service.log_text()


@pytest.fixture
def small_host(tmp_path):
    """A disk of 260 MiB with no blocks kept for root, which sandboxes of 1 GiB overcommit."""
    (disk := tmp_path / "disk").mkdir()
    run("/usr/sbin/mke2fs", "-q", "-t", "ext4", "-m", "0", "-b", "4096", tmp_path / "image", "260M")
    run("mount", "-o", "loop", tmp_path / "image", disk)
    yield disk
    unmount_below(tmp_path)
    (tmp_path / "image").unlink()


def on_small_host(disk, more=None):
    settings = {"local.runtime_root": str(disk / "sandboxes"), "local.min_free_bytes": "64Mi"}
    settings |= {"resource_classes.small": {"disk": "1Gi"}} | (more or {})
    return Daemon(settings=SETTINGS | settings)


def on_disk(path):
    return path.stat().st_blocks * 512


def free_bytes(folder):
    status = os.statvfs(folder)
    return status.f_bavail * status.f_frsize


@pytest.mark.root
def test_a_host_that_fills_up_loses_no_accepted_write(small_host):
    with on_small_host(small_host) as service:
        client, env = service.client, service.create()
        folder = service.sandbox_folder(env.environment_id)
        digest = client.execute_command(env, "head -c 20M /dev/urandom | tee f | sha256sum").stdout
        client.execute_command(env, "head -c 20M /dev/zero > /tmp/scratch")
        reserve, image = folder / "volume.reserve", folder / "volume.ext4"
        # The journal, both files, and one step of the reserve.
        wait_for(lambda: on_disk(reserve) + on_disk(image) > 72 * MIB, "room for unwritten data")

        def fill_the_host():
            subprocess.run(["fallocate", "-l", "260M", small_host / "filler"], capture_output=True)
            return not on_disk(reserve) and free_bytes(small_host) < MIB

        fill_the_host()
        wait_for(lambda: on_disk(image) > 56 * MIB, "the flush")
        run("sync", "-f", folder / "workspace")
        wait_for(fill_the_host, "a disk with no room at all")

        # If its last write came within one tick of the filler, the sandbox was stopped for it.
        with contextlib.suppress(errors.SandboxRestarted):
            client.execute_command(env, "true")
        assert client.execute_command(env, "rm /tmp/scratch; sync -f .").exit_code == 0
        wait_for(lambda: free_bytes(small_host) > 12 * MIB, "deleted files' space")
        service.stop()
        service.kill_agent(env.environment_id)
        unmount_below(folder)
        # This detaches the mount's copies in any namespace that another test made meanwhile.
        (folder / "volume").rmdir()
        (folder / "volume").mkdir()
        wait_for(lambda: not loop_devices_below(folder), "the loop device's release")
        run("/usr/sbin/e2fsck", "-fn", image)
        service.start()
        content = stored(service, client.destroy_environment(env))["/workspace/f"]
        assert hashlib.sha256(content).hexdigest() == digest.split()[0]
        assert "flush_volume" not in service.log_text()


@pytest.mark.root
def test_one_user_cannot_fill_an_overcommitted_host(small_host):
    with on_small_host(small_host, {"local.min_free_bytes": "16Mi"}) as service:
        client, env, neighbour = service.client, service.create(), service.create("bob")
        client.write_file(neighbour, "/workspace/f", "the neighbour's")
        waiting = client.start_command(neighbour, "until [ -e go ]; do sleep .05; done")
        ballast = service.sandbox_folder(env.environment_id) / "files/ballast"
        wait_for(lambda: on_disk(ballast) > 800 * MIB, "the ballast")
        assert client.execute_command(env, f"truncate -s 0 {places.BALLAST}").exit_code == 1
        assert client.execute_command(env, "fallocate -l 200M big; rm big").stderr

        write = "yes | head -c 1M > /tmp/part && mv /tmp/part /tmp/f$n"
        fill = f"(for n in $(seq 300); do {write} || break; done) 2>&1 | tail -1 1<>/tmp/said"
        with agent_stopped(service, env, f"printf %200s > /tmp/said; {fill}") as tmp:
            said = tmp / "said"
            wait_for(lambda: said.exists() and "No space" in said.read_text(), "a failed write")
        run("sync", "-f", tmp)
        assert {each.read_bytes() for each in tmp.glob("f*")} == {b"y\n" * (MIB // 2)}
        with pytest.raises(errors.NoSpace, match="share of the host's disk"):
            client.write_file(env, "/workspace/more", "x" * 10**7)

        written = client.execute_command(neighbour, "head -c 8M /dev/zero > g; touch go; cat f")
        assert (written.stdout, written.stderr, written.notices) == ("the neighbour's", "", [])
        assert list(client.follow_command(neighbour, waiting.command_id))[-1].exit_code == 0
        assert client.execute_command(env, "rm -f /tmp/f*; sync -f .").exit_code == 0
        again = "head -c 20M /dev/zero > f"
        wait_for(lambda: client.execute_command(env, again).exit_code == 0, "room again")
        assert "flush_volume" not in service.log_text()
        assert "restart_sandbox" not in service.log_text()


@pytest.mark.root
def test_a_volume_that_grows_as_the_host_fills_is_stopped_with_its_files_whole(small_host):
    with on_small_host(small_host) as service:
        client, env = service.client, service.create()
        folder = service.sandbox_folder(env.environment_id)
        wait_for(lambda: on_disk(folder / "files/ballast"), "the daemon's watch")
        write = "yes | head -c 8M > /tmp/f; touch /tmp/done; sleep 60"
        with agent_stopped(
            service, env, f"until [ -e /tmp/now ]; do sleep .02; done; {write}"
        ) as tmp:
            with daemon_stopped(service):
                (tmp / "now").touch()
                wait_for((tmp / "done").exists, "the write")
                run("fallocate", "-l", str(free_bytes(small_host) - 8 * MIB), small_host / "filler")
            wait_for(lambda: "restart_sandbox" in service.log_text(), "the sandbox's restart")
        with pytest.raises(errors.SandboxRestarted, match="host's disk was nearly full"):
            client.execute_command(env, "true")
        run("sync", "-f", tmp)
        assert (tmp / "f").read_bytes() == b"y\n" * (4 * MIB)
        assert "flush_volume" not in service.log_text()


@pytest.mark.root
def test_files_that_no_walk_finds_cannot_keep_the_host_below_its_floor(small_host):
    plain = {"local.volumes": False, "local.accept_unenforced_limits": ["cpu", "memory", "disk"]}
    with on_small_host(small_host, plain) as service:
        env, neighbour = service.create(), service.create("bob")
        hide = (
            f"exec 3>f; rm f; fallocate -l {free_bytes(small_host) - 8 * MIB} /dev/fd/3; sleep 60"
        )
        with agent_stopped(service, env, hide):
            wait_for(lambda: "restart_sandbox" in service.log_text(), "the sandbox's restart")
        with pytest.raises(errors.SandboxRestarted, match="host's disk was nearly full"):
            service.client.execute_command(env, "true")
        assert service.client.execute_command(neighbour, "echo 1 > f; cat f").stdout == "1\n"


def test_the_daemon_stops_code_that_blinds_the_agent_to_a_plain_folder():
    plain = {"local.volumes": False, "local.accept_unenforced_limits": ["cpu", "memory", "disk"]}
    # Each is soon past its quota, and then grows slowly for longer than a busy daemon needs.
    slowly = "for n in $(seq 250); do {}; sleep .2; done".format
    in_bytes = "head -c 16M /dev/zero > f; " + slowly("head -c 1M /dev/zero > f$n")
    in_inodes = slowly("seq -f f$n-%g 150 | xargs touch")
    with Daemon(settings=SETTINGS | plain) as service:
        client, neighbour = service.client, service.create("bob")
        workdir = client.create_workdir(user_id="ada", quota_bytes=MIB)

        def overrun(name, fill, **options):
            env = service.create(**options)
            with pytest.raises(errors.SandboxRestarted, match=f"{name} went on growing past"):
                client.execute_command(env, f"echo kept > result; {BLIND_THE_AGENT}; {fill}")
            # It lasts until the new agent's watch has looked at the disk, and is not killed then.
            assert client.execute_command(env, "sleep .6; rm -r d; cat result").stdout == "kept\n"

        overrun("the environment", in_bytes)
        overrun("the workdir", in_inodes, workdir_id=workdir.workdir_id)
        assert client.execute_command(neighbour, "echo 1 > f; cat f").stdout == "1\n"
