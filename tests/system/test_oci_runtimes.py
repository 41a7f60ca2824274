"""An operator's choice of OCI runtime on Podman. `--variant gvisor` runs the whole suite in one."""

import signal

import pytest

from gateway_client import errors
from tests.harness import images
from tests.harness.daemon import Daemon
from tests.harness.origins import INDEX_ADDRESS, Origin

pytestmark = pytest.mark.root

WRAPPERS = {
    "gvisor": ("", ""),
    "deaf": ("--host-uds=open", ""),
    "unlimited": ("--host-uds=open", "--host-uds=open --ignore-cgroups"),
    "broken": ("--host-uds=open", "--no-such-flag"),
}


@pytest.fixture(scope="module")
def service():
    classes = {
        f"resource_classes.{name}": {"memory": "256Mi", "disk": "32Mi", "runtime": name}
        for name in (*WRAPPERS, "absent")
    }
    settings = {
        "images.default": images.busybox(),
        "local.egress_open_ranges": [INDEX_ADDRESS],
        "warm_pools.enabled": False,
    }
    daemon = Daemon("podman", classes | settings)
    for name, replaced in WRAPPERS.items():
        daemon.offer_gvisor(name, lambda wrapper, replaced=replaced: wrapper.replace(*replaced))
    with daemon:
        yield daemon


def test_a_gvisor_sandbox_is_adopted_with_its_proxy_and_its_orphans_end(service):
    client, env = service.client, service.create(resource_class="gvisor")
    assert "Starting gVisor" in client.execute_command(env, "dmesg").stdout
    service.restart(signal.SIGKILL)
    with Origin(INDEX_ADDRESS) as origin:
        fetched = client.execute_command(env, f"wget -qO- {origin.url}/zeros/2 | wc -c")
    assert fetched.stdout == f"{2 * 2**20}\n"
    job = client.start_command(env, "(setsid sleep 700 &); echo up; sleep 701", wait_seconds=30)
    client.cancel_command(env, job.command_id)
    assert client.execute_command(env, "cat /proc/*/cmdline | grep -c '70[01]'").stdout == "0\n"


def test_a_command_that_kills_its_subreaper_keeps_its_exit_code_under_gvisor(service):
    client, env = service.client, service.create(resource_class="gvisor")
    # The order in which gVisor reports the two ends is random.
    results = [client.execute_command(env, "kill -9 $PPID; exit 3") for _ in range(60)]
    assert {each.exit_code for each in results} == {3}


@pytest.mark.parametrize(
    ("runtime", "fix"),
    [
        ("absent", r"podman --runtime absent system service` listen at .*podman-absent\.sock"),
        ("deaf", "must run runsc with --host-uds=open"),
        ("unlimited", "does not hold sandboxes to these limits: cpu, memory"),
        ("broken", "docs/runtimes.md"),
    ],
)
def test_a_runtime_that_is_not_set_up_is_refused_with_the_fix(service, runtime, fix):
    with pytest.raises(errors.ImageUnusable, match=fix):
        service.create(resource_class=runtime)


def test_a_root_image_is_refused_under_gvisor(service):
    with pytest.raises(errors.ImageUnusable, match="root image cannot run under gVisor"):
        service.client.add_image("root", reference=images.busybox(), root=True, runtime="gvisor")
