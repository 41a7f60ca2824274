import contextlib
import os
import tempfile

import pytest

from gateway_client import errors
from tests.harness.waiting import wait_for

MIB = 2**20
# Each child becomes `sleep`, since under gVisor copies of Python would pass the memory limit.
FORK_UP_TO_200 = """
import os, time
made = 0
try:
    while made < 200:
        if os.fork() == 0:
            os.execvp("sleep", ["sleep", "60"])
        made += 1
        time.sleep(0.02)
except BlockingIOError:
    pass
print(made)
"""


@pytest.fixture
def env(service):
    return service.create(resource_class="cramped")


def test_the_runtime_declares_its_limits(client, runtime, declared_limits):
    [enforced] = client.readiness().checks.enforced_limits.values()
    assert declared_limits <= set(enforced)
    has_volumes = os.geteuid() == 0 and runtime in ("podman", "podman5", "process")
    assert ("disk" in enforced) == has_volumes


@pytest.mark.limit("memory")
@pytest.mark.needs("linux")
def test_only_a_real_memory_kill_is_reported_as_one(sh, python3):
    allocate = f"{python3} -c 'hog = b\"x\" * (300 << 20)'"
    if sh("cat /sys/fs/cgroup/memory.oom.group").stdout == "1\n":
        # As a kubelet on cgroup v2 has it by default: the whole container is killed.
        with pytest.raises(errors.SandboxRestarted, match=r"OOMKilled|lack of memory"):
            sh(allocate)
        assert sh("echo lives").stdout == "lives\n"
        return
    hog = sh(allocate)
    assert (hog.exit_code, hog.oom_killed) == (137, True)
    assert not sh("exit 137").oom_killed
    assert not sh("kill -9 $$").oom_killed
    assert sh("echo lives").stdout == "lives\n"


@pytest.mark.limit("cpu")
@pytest.mark.needs("linux")
def test_cpu_time_is_rationed(sh, python3):
    spin = "import time\nend = time.monotonic() + 1\nwhile time.monotonic() < end: pass"
    counters = "cat /sys/fs/cgroup/cpu.stat /sys/fs/cgroup/cpu/cpu.stat 2>/dev/null"
    throttled = f"{counters} | sed -n 's/^nr_throttled //p'"
    before = int(sh(throttled).stdout)
    wait_for(
        lambda: int(sh(f"{python3} -; {throttled}", stdin=spin).stdout) > before + 3, "throttling"
    )


def test_scratch_space_is_disk_and_not_memory(service, client):
    env = service.create()
    fill = "for f in /tmp/f ~/f; do head -c 300m /dev/zero > $f; stat -c %s $f; rm $f; done"
    assert client.execute_command(env, fill).stdout == f"{300 * MIB}\n" * 2


def test_shared_memory_works_and_is_capped(sh):
    assert sh("echo shared > /dev/shm/f; cat /dev/shm/f").stdout == "shared\n"
    blocks, block_size = map(int, sh("stat -f -c '%b %S' /dev/shm").stdout.split())
    assert blocks * block_size <= 32 * MIB


@pytest.mark.limit("processes")
def test_the_process_limit_bites_and_the_next_call_works(service, client, sh, python3):
    assert 16 < int(sh(f"exec {python3} -", stdin=FORK_UP_TO_200).stdout) < 32
    neighbour = service.create(resource_class="cramped")
    assert client.execute_command(neighbour, "echo $(echo forked)").stdout == "forked\n"
    assert sh("echo $(echo next) | cat", timeout_seconds=20).stdout == "next\n"


@pytest.mark.limit("processes")
def test_a_bounded_fork_bomb_is_survived(sh, processes):
    assert sh("ulimit -Hu").stdout == "32\n"
    bomb = "b() { if [ $1 -gt 0 ]; then b $(($1 - 1)) & b $(($1 - 1)) & fi; sleep 20; }"
    bomb += "; b 7 & exec sleep 20"
    assert sh(bomb, timeout_seconds=1).timed_out
    assert "sleep 20" not in processes()
    sh(f"{bomb} &")
    assert sh("sleep .3; echo next | cat", timeout_seconds=30).stdout == "next\n"


@pytest.mark.limit("file_size")
def test_no_file_outgrows_the_quota(sh):
    assert sh("head -c 40m /dev/zero > big").exit_code != 0
    assert int(sh("stat -c %s big").stdout) <= 32 * MIB


def test_a_full_disk_refuses_writes_and_allows_cleaning_up(client, env, sh):
    client.write_file(env, "/workspace/f", "precious")
    filled = sh("for n in 1 2 3; do head -c 12m /dev/zero > fill$n; done")
    assert "No space" in filled.notices[0]
    with pytest.raises(errors.NoSpace, match="no space"):
        client.write_file(env, "/workspace/f", "replacement")
    assert "File too large" in sh("dd if=/dev/zero of=more bs=1M count=1").stderr
    assert client.download_file(env, "/workspace/f") == b"precious"
    assert "fill1" in [entry.name for entry in client.list_dir(env).entries]
    assert sh("rm fill*").exit_code == 0
    client.write_file(env, "/workspace/f", "replacement")
    assert sh("echo works > g; cat f g").stdout == "replacementworks\n"


@pytest.mark.parametrize("by_command", [True, False], ids=["command", "upload"])
def test_space_that_others_free_does_not_hide_a_full_quota(service, client, env, sh, by_command):
    with tempfile.TemporaryFile(dir=service.folder) as neighbour:
        os.posix_fallocate(neighbour.fileno(), 0, 256 * MIB)
        sh("head -c 28m /dev/zero > f")
        assert client.get_resource_usage(env).disk_bytes >= 28 * MIB
    if by_command:
        assert "No space" in sh("head -c 6m /dev/zero > g").notices[0]
    else:
        client.upload_file(env, "/workspace/g", bytes(3 * MIB))
        with pytest.raises(errors.NoSpace):
            client.upload_file(env, "/workspace/h", bytes(3 * MIB))


@pytest.mark.parametrize(
    "write",
    [
        "head -c 4m /dev/zero > /tmp/f$n",
        "mkdir ~/d$n; head -c 4m /dev/zero > ~/d$n/f; chmod 0 ~/d$n",
        "exec 3> f; rm f; sleep 60 & head -c 4m /dev/zero >&3",
    ],
    ids=["plain", "locked away", "deleted but open"],
)
def test_the_watchdog_stops_a_command_at_the_quota(sh, write):
    result = sh(f"for n in $(seq 15); do {write}; done; sleep 60", timeout_seconds=30)
    assert (result.code, result.exit_code) == ("NoSpace", 137)


def test_resource_usage_follows_what_runs(client, env, sh, python3):
    idle = client.get_resource_usage(env)
    hog = "hog = b'x' * (40 << 20); open('ready', 'w')\nwhile True: pass"
    sh("head -c 5m /dev/zero > f")
    pid = sh(f'{python3} -c "{hog}" & until [ -e ready ]; do sleep .02; done; echo $!').stdout
    busy = wait_for(lambda: (now := client.get_resource_usage(env)).cpu_cores and now, "CPU use")
    assert 40 * MIB < busy.memory_bytes - idle.memory_bytes < 70 * MIB
    assert 5 * MIB <= busy.disk_bytes - idle.disk_bytes < 6 * MIB
    assert (busy.processes, busy.memory_limit_bytes) == (1, 128 * MIB)
    sh(f"kill {pid}")
    assert client.get_resource_usage(env).cpu_seconds >= busy.cpu_seconds > idle.cpu_seconds


@pytest.mark.any_user
def test_the_count_of_many_files_is_renewed_by_asking(client, env, sh):
    def used():
        return client.get_resource_usage(env).disk_bytes

    sh("seq 5000 | xargs touch")
    counted = wait_for(lambda: (now := used()) >= 5000 * 1024 and now, "the first count")
    client.upload_file(env, "/workspace/more", bytes(MIB))
    wait_for(lambda: used() >= counted + MIB, "another count")


@pytest.mark.limit("memory")
@pytest.mark.any_user
def test_a_memory_hog_is_killed_and_the_files_stay(sh, python3):
    """The kernel kills the hog alone, or else the whole sandbox."""
    sh("echo kept > f")
    with contextlib.suppress(errors.SandboxRestarted):
        assert sh(f"{python3} -c 'hog = b\"x\" * (300 << 20)'").exit_code == 137
    assert sh("cat f").stdout == "kept\n"
