import contextlib
import json
import subprocess

import httpx

from tests.harness.waiting import free_port, wait_for

FAMILIES = {
    "gauge": """active_environments pending_usage_total backend_health backend_active_environments
        storage_size_bytes warm_pool_idle_total warm_pool_warming_total stopping_failed_current""",
    "counter": """create_environment destroy_environment execute_command kubernetes_api_errors
        local_runtime_errors cleanup storage_operations object_storage_operations artifacts
        object_storage_bytes warm_pool_acquire warm_pool_refill stopping_failed
        supervisor_restarts""",
    "histogram": "environment_start_seconds command_duration_seconds warm_pool_bind_seconds",
}


@contextlib.contextmanager
def prometheus(folder, target):
    scrape = {"job_name": "exec", "static_configs": [{"targets": [target]}]}
    config = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [scrape]}
    (folder / "config.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    options = ["--config.file=config.yml", "--storage.tsdb.path=data"]

    def query(expression):
        with contextlib.suppress(httpx.HTTPError):
            answer = httpx.get(f"http://{address}/api/v1/query", params={"query": expression})
            return [
                float(e["value"][1]) for e in answer.raise_for_status().json()["data"]["result"]
            ]

    with subprocess.Popen(
        ["prometheus", *options, f"--web.listen-address={address}"], cwd=folder
    ) as server:
        try:
            yield query
        finally:
            server.kill()


def test_prometheus_scrapes_what_happened(service, tmp_path):
    client = service.client
    wait_for(service.spares, "a spare")
    done, stuck = service.create("private-user"), service.create(resource_class="medium")
    for command in ("echo 12345 > f", "exit 41", "exit 42"):
        client.execute_command(done, command)
    client.destroy_environment(done)
    client.execute_command(stuck, "truncate -s 2G big")
    service.post("destroy_environment", environment_id=stuck.environment_id)
    service.post("create_environment", resource_class="private-class")

    expected = {
        'create_environment_total{status="success",backend_type="local"}': [1, 1],
        'create_environment_total{status="InvalidRequest",resource_class="unknown"}': [1],
        'destroy_environment_total{status="ArtifactLimitExceeded"}': [1],
        'execute_command_total{exit_code="other",status="failure"}': [2],
        'active_environments{state="STOPPING_FAILED",resource_class="medium"}': [1],
        'stopping_failed_total{reason="limit"}': [1],
        'artifacts_total{status="success"}': [1],
        'warm_pool_acquire_total{status="hit"}': [1],
        'warm_pool_idle_total{image_ref="default"}': [1],
        'supervisor_restarts_total{child="http"}': [0],
        "warm_pool_bind_seconds_count": [1],
        "command_duration_seconds_count": [4],
        "stopping_failed_current": [1],
        "pending_usage_total": [1],
        "backend_health": [1],
    }
    with prometheus(tmp_path, service.url.removeprefix("http://")) as query:
        wait_for(lambda: query("exec_service_warm_pool_idle_total == 1"), "a scrape", 60)
        assert {name: query(f"exec_service_{name}") for name in expected} == expected
        assert query("up") == [1]

    text = service.http.get("/metrics").text
    assert "private" not in text and "env_" not in text
    for kind, names in FAMILIES.items():
        for name in names.split():
            assert f"# TYPE exec_service_{name}{'_total' * (kind == 'counter')} {kind}\n" in text
