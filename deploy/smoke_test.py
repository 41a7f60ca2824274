"""Checks the deployment that the environment names. Its argument is a command that restarts it."""

import hashlib
import io
import os
import secrets
import subprocess
import sys
import time

import httpx

from gateway_client import ExecServiceError, InputObject, SyncComputeClient, routes
from gateway_client.client.environ import objects_from, tls_from
from gateway_client.contract.admin.usage import UsageRecord

CONTENT = b"x,y\n1,2\n"
SHA256 = hashlib.sha256(CONTENT).hexdigest()
REMOVAL_SECONDS = 30


def check(what: str, holds: object) -> None:
    print(f"{'ok' if holds else 'FAIL':4}  {what}", flush=True)
    if not holds:
        sys.exit(1)


def pending_record(client: SyncComputeClient, environment_id: str) -> UsageRecord | None:
    after_id: int | None = 0
    while after_id is not None:
        page = client.list_pending_usage(after_id=after_id)
        for record in page.records:
            if record.environment_id == environment_id:
                return record
        after_id = page.next_after_id
    return None


def check_probes(client: SyncComputeClient) -> None:
    check("/health answers", client.check_health())
    check("/ready says ready", client.check_ready())
    url = os.environ["EXECUTION_SERVICE_URL"].rstrip("/")
    metrics = httpx.get(f"{url}/metrics", verify=tls_from(os.environ), trust_env=False)
    check("/metrics can be read", "exec_service_backend_health" in metrics.text)
    backends = client.admin(routes.BACKENDS).backends
    check("/admin/backends shows a healthy backend", any(each.healthy for each in backends))


def check_job(client: SyncComputeClient) -> str:
    objects, key = objects_from(os.environ), f"tmp/smoke-{secrets.token_hex(8)}"
    objects.put(key, io.BytesIO(CONTENT))
    item = InputObject(
        object_key=key, sha256=SHA256, size_bytes=len(CONTENT), mount_path="/workspace/in.csv"
    )
    try:
        env = client.create_environment(
            user_id="smoke-test", thread_id="smoke", input_objects=[item], max_runtime_seconds=120
        )
    finally:
        objects.delete(key)
    check("an environment is created", env.created.status == "running")
    version = client.execute_command(env, "python --version").stdout.strip()
    check(f"a command runs: {version}", version.startswith("Python 3"))
    client.write_file(env, "/workspace/note", "温度\n")
    check("a file reads as written", client.read_file(env, "/workspace/note").content == "温度\n")
    hashed = client.execute_command(env, "sha256sum in.csv && cp in.csv out.csv").stdout
    check("the input has its SHA-256", hashed.startswith(SHA256))

    ended = client.destroy_environment(env, output_paths=["/workspace/out.csv"])
    described = [(each.sha256, each.size_bytes) for each in ended.artifacts]
    check("the output is the one artifact", described == [(SHA256, len(CONTENT))])
    stored = b"".join(objects.read(ended.artifacts[0].object_key))
    objects.delete(ended.artifacts[0].object_key)
    check("the artifact is in the store", stored == CONTENT)
    check("usage is returned", ended.usage.runtime_seconds > 0 and ended.usage.command_count == 2)

    def is_removed() -> bool:
        return not any(each.removals_pending for each in client.admin(routes.BACKENDS).backends)

    give_up = time.monotonic() + REMOVAL_SECONDS
    while not (removed := is_removed()) and time.monotonic() < give_up:
        time.sleep(0.2)
    check("the sandbox is removed", removed)
    return env.environment_id


try:
    with SyncComputeClient.from_env(retry_seconds=60) as client:
        check_probes(client)
        environment_id = check_job(client)
        record = pending_record(client, environment_id)
        check("the usage is pending", record)
        restarting = time.monotonic()
        subprocess.run(sys.argv[1], shell=True, check=True)
        uptime = client.admin(routes.STATS).uptime_seconds
        check("the service restarted", uptime < time.monotonic() - restarting)
        check("the usage is still pending", pending_record(client, environment_id) == record)
        assert record
        client.mark_usage_settled(usage_ids=[record.id])
except (ExecServiceError, ValueError, subprocess.CalledProcessError) as error:
    check(str(error), False)
