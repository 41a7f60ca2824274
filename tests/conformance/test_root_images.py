"""Root in a sandbox: what it can do, and what contains it."""

import os
import random
import stat
from functools import partial
from pathlib import Path

import pytest

from gateway_client import SyncComputeClient, errors, routes
from tests.harness import images
from tests.harness.apt_mirror import apt_mirror
from tests.harness.installs import IMAGE
from tests.harness.restores import back_up, restore, set_aside
from tests.harness.snapshots import SEEDS, output_of, pause_on_disk
from tests.harness.waiting import wait_for

pytestmark = [pytest.mark.image, pytest.mark.local, pytest.mark.needs("no_variant")]

TASK = {
    "Containerfile": f"FROM {IMAGE}\nCOPY . /testbed\nWORKDIR /testbed\n"
    "RUN rm Containerfile && git init -q && git add . && git commit -qm first\n",
    ".gitignore": "main\n",
    "main.c": '#include <greet.h>\n#include <stdio.h>\nint main(void) { puts("helo"); }\n',
    "Makefile": "test: main\n\ttest $$(./main) = hello\n",
}
ONLY_SOURCE = "rm -rf /etc/apt/sources.list.d/*; echo '{}' > /etc/apt/sources.list"

# The runtime makes what is left out anew for each container.
DESCRIBE = r"""find / -xdev -mindepth 1 \
\( -regex '/\(proc\|sys\|dev\|run\|skills\|threads\|\..*\)' \
-o -regex '/etc/\(hostname\|hosts\|resolv.conf\|mtab\)' \) -prune \
-o -type d -regex '/[^/]*' -printf '%p %M %U:%G\n' -o -type d -printf '%p %M %U:%G %T@\n' \
-o -printf '%p %M %U:%G %T@ %s %n %l\n' > /dev/shm/found
find /etc/skel /opt /home /usr/share/base-* /usr/share/perl5 /workspace -type f -exec cksum {} +
cat /dev/shm/found"""
# Each gets a path of the image, and a name that is new.
FILE_CHANGES = [
    "rm {0}",
    "echo {1} >> {0}",
    "printf X | dd of={0} conv=notrunc status=none; touch -d @1 {0}",
    "chown 1234:100 {0}; chmod 6711 {0}",
    "rm {0}; mkdir {0}; touch {0}/{1}",
    "ln -sf /{1} {0}; chown -h 7:8 {0}",
    "cp {0} /opt/copy-{1}; ln -f /opt/copy-{1} {0}",
    "mv {0} /opt/moved-{1}",
]
FOLDER_CHANGES = [
    "rm -r {0}",
    "rm -r {0}; mkdir {0}",
    "rm -r {0}; echo {1} > {0}",
    "rm -r {0}; ln -s /etc {0}",
    "mv {0} /opt/folder-{1}",
    "chown 65534:0 {0}; chmod 2000 {0}",
    "mkfifo {0}/{1}; truncate -s 9M {0}/sparse",
]


@pytest.fixture(scope="module")
def mirror(tmp_path_factory):
    with apt_mirror(tmp_path_factory.mktemp("mirror")) as line:
        yield line


@pytest.fixture(scope="module")
def image(service):
    """Its default user is `dev`, who may use sudo."""
    reference = images.derived(images.debian(), ["USER dev"])
    service.account.load_image(reference)
    service.client.add_image("debian", reference=reference, root=True)
    yield "debian"
    service.client.remove_image("debian")


@pytest.fixture
def env(service, image):
    return service.create(image_ref=image)


@pytest.fixture
def as_root(sh):
    return partial(sh, user="root")


@pytest.mark.any_user
def test_a_coding_task_from_a_containerfile_to_its_diff(service, client, mirror, tmp_path):
    for name, text in TASK.items():
        (tmp_path / name).write_text(text)
    client.add_image("task", build=tmp_path, root=True)
    env = service.create(image_ref="task")
    sh = partial(client.execute_command, env)
    assert "greet.h: No such file" in sh("make").stderr
    installed = sh(f"{ONLY_SOURCE.format(mirror)}; apt-get update && apt-get install libgreet-dev")
    assert installed.exit_code == 0, installed
    assert "Error 1" in sh("make").stderr
    [found] = client.grep_files(env, "helo", "/testbed", glob="*.c").matches
    client.edit_file(env, found.path, '"helo"', "GREETING")
    assert sh("make").exit_code == 0
    assert client.run_python(env, "import os; os.getuid(), os.getcwd()").value == "(0, '/testbed')"
    sh("git diff > /workspace/fix.patch")
    patch = client.download_file(env, "/workspace/fix.patch").decode()
    assert "+int main(void) { puts(GREETING); }" in patch.splitlines()
    assert [each.logical_path for each in client.destroy_environment(env).artifacts] == [
        "/workspace/fix.patch"
    ]
    client.remove_image("task")


def test_commands_run_as_the_images_user_or_a_named_one_and_sudo_works(client, env, sh, mirror):
    who = 'echo "$(id -un) $(id -Gn) $HOME $USER" > /dev/stdout'
    assert sh(who).stdout == "dev dev users /home/dev dev\n"
    assert sh(who, user="root").stdout == "root root /root root\n"
    assert sh("id -u; id -g", user="4321:users").stdout == "4321\n100\n"
    assert sh(who).stdout == "dev dev users /home/dev dev\n"
    assert client.execute_in_session(env, "id -un", user="nobody").stdout == "nobody\n"
    for unknown in ("absent", "dev:absent", "70000"):
        with pytest.raises(errors.UserUnavailable):
            sh("true", user=unknown)

    sh(ONLY_SOURCE.format(mirror), user="root")
    installed = sh("sudo apt-get update && sudo apt-get install libgreet-dev")
    assert installed.exit_code == 0, installed
    assert sh("stat -c %u /var/lib/greet; sudo printenv no_proxy").stdout.startswith("321\nlocal")
    assert sh("sudo adduser --quiet --disabled-password --gecos '' new").exit_code == 0
    assert sh("touch result && cd && pwd", user="new").stdout == "/home/new\n"
    assert sh("sudo sleep 700", timeout_seconds=0.5).timed_out
    assert sh("pgrep sleep").stdout == ""


def test_a_removed_result_goes_whoever_owns_it(client, env, as_root):
    as_root("mkdir -m 700 out; touch out/f out/stays; chmod 600 out/f")
    client.sync_outputs(env)
    client.add_inputs(env, [], removed_paths=["/workspace/out/f"])
    assert as_root("ls out; stat -c %a out").stdout == "stays\n700\n"


def test_file_tools_reach_what_their_users_commands_reach(client, env, sh, as_root):
    for attempt in (
        partial(client.write_file, env, "/etc/hosts", "x"),
        partial(client.upload_file, env, "/usr/big", bytes(2**21)),
        partial(client.read_file, env, "/etc/shadow"),
        partial(client.list_dir, env, "/root"),
        partial(client.delete_file, env, "/etc/hosts"),
    ):
        with pytest.raises(errors.PermissionDenied):
            attempt()
        attempt(user="root")
    client.write_file(env, "/home/dev/new/f", "one")
    client.edit_file(env, "/home/dev/new/f", "one", "two", user="root")
    client.upload_file(env, "/home/dev/big", bytes(2**21))
    client.move_file(env, "/usr/share/dpkg", "/moved", user="root")
    assert sh("cd; stat -c %U new new/f big; cat new/f").stdout == "dev\ndev\ndev\ntwo"
    assert {"/moved", "/usr"} < {each.path for each in client.list_dir(env, "/").entries}
    assert client.glob_files(env, "*/cputable", "/").matches == ["/moved/cputable"]
    as_root("ln -s /proc/1/mem /memory")
    for path in ("/proc/self/environ", "/memory", "/.exec/state/keys", "/dev/zero"):
        with pytest.raises(errors.InvalidPath):
            client.read_file(env, path, user="root")


def test_root_has_no_privilege_outside_its_sandbox(
    service, client, minio, env, as_root, image, tmp_path
):
    other = service.create("ada", image_ref=image)
    client.execute_command(other, "touch /theirs-7f3 /tmp/theirs-7f3; sleep 777 &", user="root")
    for attempt in (
        "mount -t tmpfs none /mnt",
        "mount -o remount,rw /.exec/control",
        "umount /.exec/python",
        "mknod /disk b 7 0",
        "touch /dev/f || touch /sys/fs/cgroup/f",
        "unshare --user true",
        "echo 5 > /proc/sys/user/max_user_namespaces",
        "echo x >> /.exec/control/agent.pyz",
        "touch /.exec/python/bin/x",
        "mv /.exec /elsewhere",
        "cat /proc/1/environ",
        "head -c 1 /proc/1/mem",
        "find / -name theirs-7f3 -not -path '/proc/*' 2>/dev/null | grep .",
        "grep -l '77[7]' /proc/[0-9]*/cmdline",
    ):
        assert as_root(attempt).exit_code != 0, attempt
    assert as_root("grep CapBnd /proc/self/status").stdout.split()[1] == "00000000000000fb"

    as_root("cp /usr/bin/id /workspace/id; cp /usr/bin/id /id; chmod 4755 /id /workspace/id")
    folder = service.sandbox_folder(env.environment_id)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    owners = {(folder / each).stat().st_uid for each in ("workspace/id", "layer/upper/id")}
    processes = [Path(f"/proc/{service.agent_pid(each.environment_id)}") for each in (env, other)]
    own, others = (
        int((each / "status").read_text().split("Uid:")[1].split()[0]) for each in processes
    )
    assert (owners, own != 0) == ({own}, True)
    if service.account.uid == 0:
        assert abs(own - others) >= 65536
        assert os.statvfs(folder / "layer/upper").f_flag & os.ST_NOSUID
    with SyncComputeClient.from_env(service.client_variables | minio.variables()) as saving:
        [saved] = saving.fetch_artifacts(client.destroy_environment(env).artifacts, tmp_path)
    assert stat.S_IMODE(saved.stat().st_mode) == 0o755
    wait_for(lambda: not folder.exists(), "the removal of other users' files")


def test_writes_to_the_image_count_against_the_disk_quota(service, client, image):
    env = service.create(image_ref=image, resource_class="cramped")
    sh = partial(client.execute_command, env, user="root")
    fill = "for n in $(seq 15); do head -c 4M /dev/zero > /usr/f$n; done; sleep 60"
    assert sh(fill, timeout_seconds=30).code == "NoSpace"
    assert int(sh("cat /usr/f[0-9]* | wc -c").stdout) > 20 * 2**20
    with pytest.raises(errors.NoSpace):
        client.write_file(env, "/usr/more", "x" * 2**20, user="root")
    assert sh("rm /usr/f[0-9]*").exit_code == 0
    assert sh("head -c 4M /dev/zero > /usr/f").exit_code == 0


def test_its_changes_outlast_a_restart_and_a_wrecked_image_loses_no_result(
    service, client, minio, env, as_root
):
    as_root("umask 077; mkdir private; echo mine > private/f; echo kept > /opt/f; rm /usr/bin/tac")
    as_root("echo /absent.so > /etc/ld.so.preload; echo '127.0.0.1 db' >> /etc/hosts")
    service.kill_agent(env.environment_id)
    with pytest.raises(errors.SandboxRestarted):
        as_root("true")
    assert "absent.so" not in (service.sandbox_folder(env.environment_id) / "agent.log").read_text()
    shown = as_root("cat /opt/f; command -v tac; tail -1 /etc/hosts; unshare -U echo made").stdout
    assert shown == "kept\n127.0.0.1 db\n"

    as_root("rm -rf /usr /etc")
    with pytest.raises(errors.InterpreterUnavailable, match="cannot be run"):
        as_root("true")
    service.kill_agent(env.environment_id)
    assert minio.contents(client.destroy_environment(env)) == {"/workspace/private/f": b"mine\n"}


@pytest.mark.parametrize("seed", SEEDS)
def test_any_tree_of_changes_to_the_image_is_restored(service, client, env, seed):
    sh, rng = partial(output_of, client, user="root"), random.Random(seed)

    def tree_of(each):
        return set(sh(each, DESCRIBE).splitlines())

    def changed(each, name):
        files = sh(each, "find /usr/share/base-* /usr/share/perl5 -type f -links 1").split()
        folders = sh(each, "find /usr/share/doc -mindepth 1 -maxdepth 1 -type d").split()
        script = [f"install -o dev -m 600 /etc/passwd /workspace/{name}; cp /etc/group ~dev/{name}"]
        for changes, paths in ((FILE_CHANGES, files), (FOLDER_CHANGES, folders)):
            chosen = rng.sample(sorted(paths), len(changes))
            script += [e.format(path, name) for e, path in zip(changes, chosen, strict=True)]
        sh(each, "\n".join(["set -e", *script]))
        return tree_of(each)

    first = changed(env, "a")
    snapshot = client.snapshot_environment(env)
    assert snapshot.size_bytes < 2**20, "it has more than the changes"
    restored = service.create(snapshot_id=snapshot.snapshot_id)
    assert tree_of(restored) == first
    second = changed(restored, "b")
    [child] = client.fork_environment(restored)
    assert tree_of(child) == second
    third = changed(child, "c")
    pause_on_disk(service, child)
    client.resume_environment(child)
    assert tree_of(child) == third
    client.roll_back_environment(child, snapshot.snapshot_id)
    client.delete_snapshot(snapshot.snapshot_id, user_id="ada")
    assert tree_of(child) == first
    assert output_of(client, child, "sudo id -u; stat -c %U /workspace; touch new") == "0\ndev\n"


@pytest.mark.any_user
def test_one_that_the_database_has_lost_is_still_collected(service, client, minio, image):
    backup, env = back_up(service), service.create(image_ref=image)
    client.execute_command(env, "umask 077; printf unsaved > f", user="root")
    restore(service, backup, with_records=False)
    wait_for(lambda: env.environment_id in set_aside(service), "it to be set aside")
    recovered = client.admin(routes.RETRY, environment_id=env.environment_id)
    assert minio.contents(recovered) == {"/workspace/f": b"unsaved"}


@pytest.mark.rootless_podman
def test_no_sandbox_can_lease_the_interpreter_that_all_share(service, client):
    lease = """import fcntl, glob
for name in glob.glob("/.exec/python/**/*.pyc", recursive=True):
    try: fcntl.fcntl(open(name), fcntl.F_SETLEASE, fcntl.F_WRLCK); print("leased")
    except BlockingIOError: print("refused")"""
    printed = client.execute_command(service.create(), "python3 -", stdin=lease).stdout
    assert set(printed.split()) == {"refused"}
