"""One suite for every runtime, through the real daemon and MinIO."""

import os
import shlex
from functools import partial

import pytest

from gateway_client import State
from runtime.agent import places
from tests.harness.cluster import Namespace, PodDaemon
from tests.harness.daemon import Daemon
from tests.harness.network import resolving
from tests.harness.origins import INDEX_ADDRESS
from tests.harness.protected_origin import trust_protected_origins
from tests.harness.relay import Relay
from tests.harness.variants import FEATURES, VARIANTS
from tests.harness.waiting import wait_for

EVERY_LIMIT = {"cpu", "file_size", "memory", "processes"}
WITHOUT_CGROUPS = {"file_size", "processes"}

# The limits that each runtime must declare. Only root can run as two users.
DECLARED = {"podman": WITHOUT_CGROUPS, "process": WITHOUT_CGROUPS}
if os.geteuid() == 0:
    DECLARED |= {
        "podman": EVERY_LIMIT,
        "podman5": EVERY_LIMIT,
        "podman-unprivileged": WITHOUT_CGROUPS,
        "process-unprivileged": WITHOUT_CGROUPS,
    }

SETTINGS = {
    "resource_classes.small": {"cpu": 1, "memory": "256Mi", "processes": 96, "disk": "1Gi"},
    "resource_classes.cramped": {"cpu": 0.5, "memory": "128Mi", "processes": 32, "disk": "32Mi"},
    "limits.search_timeout_seconds": 2,
    "local.egress_open_ranges": [INDEX_ADDRESS],
    "object_storage.max_artifact_files": 50,
    "object_storage.max_artifact_object_bytes": "30Mi",
    "object_storage.max_artifact_total_bytes": "50Mi",
    # A pause goes on to disk on every runtime, and never because of the host's other work.
    "snapshots.freeze_seconds": 0,
    "snapshots.min_free_memory_percent": 0,
}
EMPTY_IT = """kill -9 -1; roots="/workspace /__global__ /tmp $HOME"
chmod -R u+rwX $roots; find $roots -mindepth 1 -maxdepth 1 -exec rm -rf {} +"""


def variant_of(config):
    if (name := config.getoption("variant")) and name not in VARIANTS:
        raise pytest.UsageError(f"--variant is one of {', '.join(VARIANTS)}")
    return VARIANTS.get(name)


def needs_of(item):
    needs = {need for marker in item.iter_markers("needs") for need in marker.args}
    assert needs <= FEATURES.keys(), item
    return needs


def pytest_generate_tests(metafunc):
    runtimes = ["kubernetes"] if metafunc.config.getoption("kubernetes") else DECLARED
    if metafunc.config.getoption("variant"):
        runtimes = ["podman"]
    if chosen := metafunc.config.getoption("runtimes"):
        runtimes = chosen.split(",")
    metafunc.parametrize("runtime", runtimes, indirect=True, scope="session")


def pytest_collection_modifyitems(config, items):
    if variant := variant_of(config):
        left_out = [item for item in items if {*variant.lacks, "no_variant"} & needs_of(item)]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]

    def applies(item):
        runtime = getattr(item, "callspec", None) and item.callspec.params.get("runtime")
        if not item.nodeid.startswith("tests/conformance"):
            return True
        if item.get_closest_marker("rootless_podman"):
            return runtime == "podman-unprivileged"
        if runtime == "kubernetes":
            return not item.get_closest_marker("local")
        if runtime not in ("podman", "process") and item.get_closest_marker("any_user"):
            return False
        if limit := item.get_closest_marker("limit"):
            return limit.args[0] in DECLARED[runtime]
        return not item.get_closest_marker("image") or runtime.startswith("podman")

    items[:] = filter(applies, items)


@pytest.fixture(scope="session")
def runtime(request):
    return request.param


@pytest.fixture(scope="session")
def variant(pytestconfig):
    return variant_of(pytestconfig)


@pytest.fixture(scope="session")
def store_relay(minio):
    with Relay(minio.endpoint) as relay:
        yield relay


@pytest.fixture(scope="session")
def service(runtime, variant, minio, store_relay, installs):
    name, _, unprivileged = runtime.partition("-")
    account = installs.unprivileged if unprivileged else None
    if name == "podman5":
        name, account = "podman", installs.podman5
    settings = minio.settings(store_relay.url) | SETTINGS
    if name == "kubernetes":
        with (
            Namespace() as namespace,
            trust_protected_origins(PodDaemon(namespace, settings)) as daemon,
        ):
            namespace.share(daemon.folder / "workdirs")
            yield daemon
    else:
        daemon = trust_protected_origins(Daemon(name, settings, account))
        if runtime == "podman5":
            daemon.program = None  # A fork starts seconds sooner.
        if runtime == "podman-unprivileged":
            daemon.variables |= resolving(daemon.folder, [("pypi.example.org", "127.0.0.3")])
        with variant.running(daemon) if variant else daemon:
            yield daemon


@pytest.fixture
def declared_limits(runtime):
    return EVERY_LIMIT if runtime == "kubernetes" else DECLARED[runtime]


@pytest.fixture(scope="module")
def reused(service):
    """At most one environment, which the tests of a module marked `reuses_env` pass on."""
    kept = []
    yield kept
    for env in kept:
        service.client.destroy_environment(env, persist_outputs=False)


@pytest.fixture(autouse=True)
def client(service, store_relay, reused):
    if service.runtime == "kubernetes":
        # After a restart, a create is refused if the Pod that probes the limits is slow to start.
        wait_for(service.client.check_ready, "the probe", 120)
    log_start = len(service.log_text())
    yield service.client
    # pytest shows these if the test has failed.
    lines = service.log_text()[log_start:].splitlines()
    print(*(each for each in lines if '"level": "info"' not in each), sep="\n")
    store_relay.refuse_requests_with = None
    for left in service.client.list_environments(user_id="ada", thread_id="t1").environments:
        if left.environment_id not in [env.environment_id for env in reused]:
            service.client.destroy_environment(left, persist_outputs=False)
    service.assert_no_traceback(log_start)


@pytest.fixture
def env(request, service, reused):
    if not request.node.get_closest_marker("reuses_env"):
        return service.create()
    if reused and service.state_of(reused[0]) == State.RUNNING:
        assert service.client.execute_command(reused[0], EMPTY_IT).exit_code == 0
    else:
        reused[:] = [service.create()]
    return reused[0]


@pytest.fixture
def sh(client, env):
    return partial(client.execute_command, env)


@pytest.fixture
def is_linux(variant):
    """False under gVisor."""
    return not (variant and "linux" in variant.lacks)


@pytest.fixture
def python3(variant):
    """A Python for a test to use as its tool. An image that has none borrows the agent's."""
    if variant and "python" in variant.lacks:
        return f"{shlex.join(places.PYTHON_COMMAND)} -I -S -u"
    return "python3"


@pytest.fixture
def processes(sh):
    """The command lines that are running in `env`."""
    script = r"for p in /proc/[0-9]*; do tr '\0' ' ' < $p/cmdline; echo; done 2>/dev/null"
    return lambda: {line.strip() for line in sh(script).stdout.splitlines()}
