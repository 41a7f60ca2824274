"""Images that are registered at run time, on real Podman and with a real registry."""

import json
import os
import secrets
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from gateway_client import State, errors, routes
from gateway_client.contract.admin.images import CONTEXT_PART_BYTES
from runtime.backends.local.podman import PodmanEngine
from runtime.backends.local.podman_images import BORROWED, OWNED, PodmanImages
from tests.harness import images
from tests.harness.browser import chromium, sign_in
from tests.harness.daemon import Daemon
from tests.harness.installs import Account, run
from tests.harness.registry import PASSWORD, Registry, untag_all
from tests.harness.waiting import wait_for


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry")) as started:
        yield started
    # A build's base image stays in Podman's storage.
    subprocess.run(["podman", "rmi", f"{started.host}/team/base"], capture_output=True)


@pytest.fixture(scope="module")
def shared_daemon(registry):
    daemon = Daemon(
        "podman",
        {
            "images.patterns": [f"{registry.host}/bench/*"],
            "images.registry_auth_file": str(registry.auth_file),
            "images.allowed": {"absent": "localhost/exec-test-absent"},
            "cleanup.interval_seconds": 0.2,
            "warm_pools.pools": [],
            "warm_pools.max_warm_envs_global": 1,
        },
    )
    daemon.account.options["env"]["CONTAINERS_REGISTRIES_CONF"] = str(registry.podman_config)
    with daemon:
        try:
            yield daemon
        finally:
            untag_all(daemon)


def registered(service):
    return [each for each in service.client.list_images().images if each.origin != "config"]


def exists(image):
    return subprocess.run(["podman", "image", "exists", image]).returncode == 0


def publish(registry, path, marker):
    """Push BusyBox with `marker` in its ENV, and leave no copy in Podman's storage."""
    reference = f"{registry.host}/{path}"
    recipe = f"FROM {images.busybox()}\nENV MARKER={marker}\nLABEL run={secrets.token_hex(4)}"
    (context := registry.folder / "empty").mkdir(exist_ok=True)
    run("podman", "build", "--layers=false", "-t", reference, "-f", "-", context, input=recipe)
    run("podman", "push", "--tls-verify=false", f"--authfile={registry.auth_file}", reference)
    run("podman", "rmi", reference)
    return reference


def marker_in(service, env):
    return service.client.execute_command(env, "echo $MARKER").stdout.strip()


def cli(service, *arguments):
    command, variables = [Account().program, "image", *arguments], service.client_variables
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def test_a_pulled_image_is_pinned_replaced_and_deleted_after_its_last_sandbox(service, registry):
    client, reference = service.client, publish(registry, "team/tool:1", "first")
    first = client.add_image("tool", reference=reference, warm=2)
    assert "warm_pools.max_warm_envs_global allows 1" in first.warning
    assert not exists(reference)
    publish(registry, "team/tool:1", "second")
    wait_for(service.warm_ids, "a warm sandbox")
    old = service.create(image_ref="tool")
    assert (marker_in(service, old), old.created.from_warm_pool) == ("first", True)

    # A short name means docker.io, for which our registry stands in.
    second = client.add_image("tool", reference="team/tool:1")
    assert marker_in(service, service.create(image_ref="tool")) == "second"
    assert (first.digest != second.digest, marker_in(service, old)) == (True, "first")
    assert exists(f"{OWNED}:{first.image_id}")
    client.destroy_environment(old)
    wait_for(lambda: not exists(f"{OWNED}:{first.image_id}"), "the old image to be deleted", 60)
    assert client.admin(routes.WARM_POOLS).pools == []


def test_a_pattern_s_image_is_pulled_once_with_credentials_that_stay_secret(service, registry):
    reference = publish(registry, "bench/task-1:latest", "task")
    with ThreadPoolExecutor(3) as pool:
        names = [reference, reference, reference.removesuffix(":latest")]
        made = list(pool.map(lambda name: service.create(image_ref=name), names))
    assert [marker_in(service, env) for env in made] == ["task"] * 3
    entries = service.client.admin(routes.AUDIT_LOG, target_id=reference).entries
    assert [(each.operation, each.status) for each in entries] == [("prepare_image", "success")]

    before = len(service.client.list_all_environments().environments)
    with pytest.raises(errors.ImageUnusable, match=r"bench/absent.*manifest unknown"):
        service.create(image_ref=f"{registry.host}/bench/absent")
    with pytest.raises(errors.InvalidRequest, match="or match"):
        service.create(image_ref=f"{registry.host}/team/tool:1")
    # A digest reaches no image that only Podman's storage has.
    digest = run("podman", "image", "inspect", "--format={{.Digest}}", images.busybox()).strip()
    with pytest.raises(errors.ImageUnusable, match="manifest unknown"):
        service.create(image_ref=f"{registry.host}/bench/task-1@{digest}")
    assert len(service.client.list_all_environments().environments) == before

    [pulled] = [each for each in registered(service) if each.name == reference]
    assert marker_in(service, service.create(image_ref=f"{reference}@{pulled.digest}")) == "task"

    said = [service.log_text(), service.client.admin(routes.AUDIT_LOG).model_dump_json()]
    service.client.follow_image(reference, said.append)
    assert "Copying" in said[-1]
    assert not any(secret in "".join(said) for secret in (PASSWORD, registry.login))


def test_a_wrong_password_or_a_damaged_file_is_named_but_not_shown(service, registry):
    right, reference = registry.auth_file.read_text(), f"{registry.host}/team/tool:1"
    wrong = json.dumps({"auths": {registry.host: {"auth": "YWRhOmd1ZXNz"}}})
    try:
        for text, cause in ((wrong, "unauthorized|authentication"), (right[:-3], "the format")):
            registry.auth_file.write_text(text)
            with pytest.raises(errors.ImageUnusable, match=cause) as refused:
                service.client.add_image("locked", reference=reference)
            assert registry.login not in str(refused.value)
    finally:
        registry.auth_file.write_text(right)


def test_the_command_builds_a_folder_and_shows_its_log(service, registry, tmp_path):
    base = publish(registry, "team/base", "base")
    (tmp_path / "Dockerfile").write_text(f"FROM {base}\nCOPY . /src\nRUN echo step-$MARKER\n")
    (tmp_path / ".dockerignore").write_text("*.key\n")
    (tmp_path / "private.key").touch()
    (tmp_path / "large").write_bytes(secrets.token_bytes(2 * CONTEXT_PART_BYTES))
    added = cli(service, "add", "built", "--build", tmp_path)
    assert (added.returncode, added.stdout[:14]) == (0, "built is ready"), added.stderr
    assert "step-base\n" in added.stderr
    env = service.create(image_ref="built")
    listing = service.client.execute_command(env, "ls /src; wc -c < /src/large").stdout
    assert listing.split() == ["Dockerfile", "large", str(2 * CONTEXT_PART_BYTES)]


def test_what_cannot_work_is_refused_with_the_cause_and_leaves_nothing(service, tmp_path):
    client, log = service.client, []
    failing = f"FROM {images.busybox()}\nRUN echo the-reason; exit 3"
    with pytest.raises(errors.ImageUnusable, match="exit status 3"):
        client.add_image("broken", containerfile=failing, on_log=log.append)
    assert "the-reason\n" in "".join(log)
    assert "the-reason" not in str(client.admin(routes.AUDIT_LOG, operation="add_image"))

    shutil.copy(shutil.which("busybox"), tmp_path)
    with pytest.raises(errors.ImageUnusable, match="/bin/sh"):
        client.add_image("broken", build=tmp_path, containerfile="FROM scratch\nCOPY busybox /")
    [failed] = [
        each for each in registered(service) if each.state == "FAILED" and not each.reference
    ]
    wait_for(lambda: not exists(f"{OWNED}:{failed.image_id}"), "the image to be deleted", 60)
    with pytest.raises(errors.InvalidRequest, match="broken failed to be added"):
        service.create(image_ref="broken")


def test_the_operator_s_own_image_outlives_its_registration(service, tmp_path):
    alias = f"localhost/exec-test-{secrets.token_hex(4)}"
    recipe = f"FROM {images.busybox()}\nENV MARKER={alias}"
    built = run("podman", "build", "-q", "-t", alias, "-f", "-", tmp_path, input=recipe).strip()
    try:
        added = service.client.add_image("own", reference=alias)
        run("podman", "untag", alias, alias)
        env = service.create(image_ref="own")
        assert marker_in(service, env) == alias
        service.client.destroy_environment(env)
        service.client.remove_image("own")
        wait_for(lambda: not exists(f"{BORROWED}:{added.image_id}"), "the tag to go", 60)
        assert exists(built)
    finally:
        wait_for(lambda: not service.containers(), "the sandboxes to be removed")
        run("podman", "rmi", built)


async def test_releasing_an_interrupted_pull_deletes_its_tag(service, registry, tmp_path):
    reference = publish(registry, "team/cut:1", "cut")
    engine = PodmanEngine(service.folder / "podman.sock", "test", "unused", tmp_path)
    store = PodmanImages(engine, registry.auth_file, tmp_path / "pulls")
    store._pin = None  # The pull then breaks off where a killed daemon could leave it.
    with pytest.raises(TypeError):
        await store.pull("img_cut", reference, lambda _: None)
    assert exists(reference)
    await store.release("img_cut")
    assert (exists(reference), list((tmp_path / "pulls").iterdir())) == (False, [])


def test_a_config_image_that_podman_lacks_fails_one_create(service):
    client = service.client.from_env(service.client_variables)
    with client, pytest.raises(errors.ImageUnusable, match="Podman has no image"):
        client.create_environment(user_id="bo", thread_id="t", image_ref="absent")
    [row] = service.client.list_all_environments(user_id="bo").environments
    assert row.state == State.FAILED


def test_the_console_builds_an_image_shows_its_log_and_removes_it(service):
    with chromium() as browser:
        page, faults = browser.new_page(viewport={"width": 1280, "height": 900}), []
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(f"{service.url}/console")
        sign_in(page, service.admin_token)
        page.get_by_role("button", name="Add an image").click()
        dialog = page.get_by_role("dialog")
        dialog.get_by_label("Name", exact=True).fill("typed")
        dialog.get_by_label("Reference").fill("dir:/etc")
        dialog.get_by_role("button", name="Add").click()
        expect(dialog.get_by_role("alert")).to_contain_text("the transport dir:")
        dialog.get_by_label("Source").select_option("Build it")
        dialog.get_by_label("Containerfile").fill(
            f"FROM {images.busybox()}\nRUN echo '<b>'$((6*7))"
        )
        dialog.get_by_label("Give its sandboxes root").check()
        dialog.get_by_role("button", name="Add").click()
        expect(dialog.get_by_label("Log", exact=True)).to_contain_text("<b>42")
        expect(dialog.locator(".badge")).to_have_text("ready")
        dialog.get_by_role("button", name="Close").click()
        created = service.create(image_ref="typed").created
        assert (created.is_root, created.working_dir) == (True, "/workspace")
        row = page.locator("#images tr", has_text="typed")
        row.get_by_role("button", name="Remove").click()
        dialog.get_by_role("button", name="Remove").click()
        expect(row).to_contain_text("retired")
    assert faults == []
