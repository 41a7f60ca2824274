"""What only a real Podman can show of the control plane."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway_client import errors, routes
from runtime.backends.local.podman_service import podman_command
from tests.harness.daemon import Daemon, delete_folder
from tests.harness.installs import IMAGE, run
from tests.harness.waiting import wait_for

ALIAS = f"localhost/exec-test-{secrets.token_hex(4)}"


@pytest.fixture(scope="module")
def shared_daemon():
    run("podman", "tag", IMAGE, ALIAS)
    settings = {
        "images.default": ALIAS,
        "local.gpus": ["/dev/zero:/dev/gpu0"],
        "warm_pools.pools": [{"min_idle": 2, "max_idle": 2}],
    }
    try:
        with Daemon("podman", settings) as daemon:
            yield daemon
    finally:
        run("podman", "rmi", ALIAS)


def full_pool(service):
    return wait_for(
        lambda: len(warm_ids := service.warm_ids()) == 2 and warm_ids, "two warm sandboxes"
    )


def test_five_claims_at_once_on_a_pool_of_two(service):
    warm_ids = full_pool(service)
    with ThreadPoolExecutor(5) as pool:
        made = list(pool.map(lambda _: service.create(), range(5)))
    assert warm_ids < {each.environment_id for each in made}
    for env in made:
        mine = service.client.execute_command(env, "echo x >> mine; cat mine")
        assert mine.stdout == "x\n"
    full_pool(service)
    assert len(service.containers()) == 7


@pytest.mark.root
def test_a_gpu_device_is_in_one_sandbox_only(service):
    holder, other = service.create(resource_class="gpu-small"), service.create()
    read = "head -c 3 /dev/gpu0 | wc -c"
    seen = [service.client.execute_command(env, read).stdout for env in (holder, other)]
    assert seen == ["3\n", "0\n"]
    with pytest.raises(errors.CapacityExhausted, match="GPUs"):
        service.create(resource_class="gpu-small")


def test_an_image_rebuilt_under_its_name_replaces_the_warm_sandboxes(service, tmp_path):
    outdated = full_pool(service)
    (tmp_path / "Dockerfile").write_text(f"FROM {IMAGE}\nENV BUILD=second\n")
    run(*podman_command(), "build", "--pull=never", "--tag", ALIAS, tmp_path)
    [pool] = service.client.admin(routes.WARM_POOLS).pools
    refilled = service.client.admin(routes.REFILL_POOL, pool_key=pool.pool_key)
    assert (refilled.generation, full_pool(service) & outdated) == (pool.generation + 1, set())
    assert service.client.execute_command(service.create(), "echo $BUILD").stdout == "second\n"


def test_strays_of_this_instance_are_removed_and_no_others(service):
    full_pool(service)
    [instance] = {each.parent for each in service.sandbox_folders()}
    (instance / "env_folder").mkdir()
    names = {label: f"env_{secrets.token_hex(4)}" for label in (instance.name, "another")}
    for label, name in names.items():
        labels = [f"--label=exec-service.instance={label}", f"--label=exec-service.sandbox={name}"]
        run(*podman_command(), "create", f"--name=exec-{name}", *labels, IMAGE, "true")
    try:
        service.restart()
        wait_for(lambda: not (instance / "env_folder").exists(), "the folder's removal")
        wait_for(lambda: f"exec-{names[instance.name]}" not in service.containers(), "the removal")
    finally:
        run(*podman_command(), "rm", f"exec-{names['another']}")


def test_running_environments_ride_out_podmans_absence(service):
    env = service.create()
    service.podman.terminate()
    service.podman.wait()
    try:
        service.restart()
        assert service.http.get("/ready").json()["reason_code"] == "no_backend_available"
        assert service.post("create_environment").status_code == 503
        service.client.execute_command(env, "echo kept > f")
        assert len(service.client.destroy_environment(env).artifacts) == 1
        [backend] = service.client.admin(routes.BACKENDS).backends
        assert (backend.healthy, "does not answer" in backend.last_error) == (False, True)
    finally:
        service.start_podman()
    wait_for(service.client.check_ready, "readiness")
    wait_for(lambda: not service.sandbox_folder(env.environment_id), "the sandbox's removal")


def test_sandboxes_lost_with_the_host_are_rescued(service):
    rescued, gone = service.create(), service.create()
    service.client.execute_command(rescued, "echo kept > f")
    service.stop()
    run(*podman_command(), "rm", "--force", *service.containers())
    delete_folder(service.sandbox_folder(gone.environment_id))
    service.start()
    records = [wait_for(lambda e=env: service.usage_of(e), "usage")[0] for env in (rescued, gone)]
    assert [
        (each.usage_estimated, len(each.artifacts), each.artifacts_lost) for each in records
    ] == [
        (True, 1, False),
        (True, 0, True),
    ]
