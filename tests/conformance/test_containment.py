import os
from pathlib import Path

import pytest

from gateway_client import errors

pytestmark = pytest.mark.reuses_env


def test_user_code_has_no_privileges(sh):
    lines = sh("cat /proc/self/status").stdout.splitlines()
    status = {name: value.split() for name, _, value in (line.partition(":") for line in lines)}
    assert "0" not in status["Uid"] + status["Gid"] + status["Groups"]
    assert status["NoNewPrivs"] == ["1"]
    for kind in ("Inh", "Prm", "Eff", "Bnd", "Amb"):
        assert int(status[f"Cap{kind}"][0], 16) == 0


@pytest.mark.local
def test_user_code_is_not_root_on_the_host(service, env, sh):
    sh("touch mine")
    made = (service.sandbox_folder(env.environment_id) / "workspace/mine").stat()
    assert 0 not in (made.st_uid, made.st_gid)
    assert made.st_uid == service.account.uid or service.account.uid == 0


def test_only_the_five_folders_are_writable(sh):
    folders = "/ /usr /usr/bin /etc /dev /home /threads /skills /.exec /.exec/control /.exec/inputs"
    assert sh(f"for d in {folders}; do touch $d/x 2>/dev/null && echo $d; done").stdout == ""
    assert sh("echo x >> /etc/passwd || echo x >> /.exec/control/agent.pyz").exit_code != 0
    assert sh("touch /workspace/x /__global__/x /tmp/x ~/x /dev/shm/x").exit_code == 0


@pytest.mark.local
def test_there_is_no_network_device(service, sh):
    assert sh("tail -n +3 /proc/net/dev | cut -d: -f1").stdout.split() == ["lo"]
    assert sh(f"echo > /dev/tcp/127.0.0.1/{service.settings['server.port']}").exit_code != 0


def test_no_secret_is_in_any_variable_or_file(service, minio):
    env = service.create(input_objects=[minio.put("/workspace/in", b"canary-0123")])
    secrets = [service.secret, service.admin_token, minio.secret_key, minio.access_key]
    places = "/proc/[0-9]*/environ /proc/[0-9]*/cmdline /.exec /etc /run /var /home /tmp /workspace"
    search = f"cat > /dev/shm/wanted; grep -rlsF -D skip -f /dev/shm/wanted {places}"
    found = service.client.execute_command(env, search, stdin="\n".join([*secrets, "canary-0123"]))
    assert found.stdout == "/workspace/in\n"
    if service.runtime == "kubernetes":
        assert not any(secret in str(service.pod(env.environment_id)) for secret in secrets)
    elif os.geteuid() == 0:
        agent_variables = Path(f"/proc/{service.agent_pid(env.environment_id)}/environ")
        assert not any(secret in agent_variables.read_text() for secret in secrets)


def test_neither_another_environment_nor_the_host_is_visible(service, client, sh):
    other = service.create()
    client.execute_command(other, "touch {.,/tmp,~,/__global__,/dev/shm}/theirs-7f3; sleep 777 &")
    found = sh("find / -name 'theirs-7f3' -not -path '/usr/*' -not -path '/proc/*' 2>/dev/null")
    assert found.stdout == ""
    assert sh("grep -l '77[7]' /proc/[0-9]*/cmdline").stdout == ""
    assert sh(f"ls {service.folder}").exit_code != 0


def test_read_only_inputs_cannot_be_changed(service, client, minio):
    paths = ["/threads/t2/notes.txt", "/workspace/data/raw.csv", "/skills/s/run.py"]
    env = service.create(input_objects=[minio.put(p, b"original", read_only=True) for p in paths])
    for path in paths:
        real = f'"$(realpath {path})"'
        attempts = [f"echo x >> {path}", f"chmod 666 {path}", f"rm -f {real}", f"mv {real} /tmp"]
        attempts.append(f"ln {real} hard && echo x > hard")
        attempts.append(f"unshare -rm sh -c 'mount -o remount,rw,bind /threads && : > {path}'")
        for attempt in attempts:
            assert client.execute_command(env, attempt).exit_code != 0, attempt
        with pytest.raises(errors.ReadOnlyPath):
            client.write_file(env, path, "x")
        with pytest.raises(errors.ReadOnlyPath):
            client.edit_file(env, path, "original", "x")
        assert client.execute_command(env, f"cat {path}").stdout == "original"
        assert client.read_file(env, path).content == "original"
    with pytest.raises(errors.ReadOnlyPath):
        client.upload_file(env, "/threads/t2/new", b"x")


def test_file_tools_follow_no_link_out_of_their_roots(client, env, sh):
    sh("ln -s /etc etc; ln -s /etc/passwd pw; ln -s ~ home; ln -s /proc/1/fd fds; ln -s loop loop")
    sh("echo inside > /tmp/t; ln -s /tmp/t fine")
    for path in ("etc/passwd", "pw", "home/x", "fds/3", "loop"):
        with pytest.raises(errors.InvalidPath):
            client.read_file(env, f"/workspace/{path}")
    for path in ("pw", "home/x"):
        with pytest.raises(errors.InvalidPath):
            client.write_file(env, f"/workspace/{path}", "x")
    with pytest.raises(errors.InvalidPath):
        client.list_dir(env, "/workspace/etc")
    assert client.grep_files(env, "root").matches == []
    assert client.read_file(env, "/workspace/fine").content == "inside\n"


def test_user_code_cannot_reach_into_the_agent(sh):
    for attempt in ("cat /proc/1/environ", "readlink /proc/1/fd/0", "head -c 1 /proc/1/maps"):
        assert sh(attempt).stdout == "", attempt
    trace = "import ctypes; print(ctypes.CDLL(None).ptrace(0x4206, 1, 0, 0))"
    assert sh("python3 -", stdin=trace).stdout == "-1\n"
