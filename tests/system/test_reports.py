"""What the operator's routes say, as against whether they answer."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gateway_client import State, SyncComputeClient, routes
from tests.harness.daemon import Daemon
from tests.harness.requests import refusal

CLASSES = {
    "small": {},
    "paid": {"cpu": 2, "memory": "3Gi", "plans": ["pro", "max"]},
    "far": {"backends": ["kubernetes"], "kubernetes": {"node_selector": {"pool": "gpu"}}},
}
PODS = {"node_selector": {"zone": "a"}, "tolerations": [{"key": "gpu", "operator": "Exists"}]}
PAID = {"resource_class": "paid", "budget_snapshot": {"plan": "pro"}}


@pytest.fixture(scope="module")
def service():
    """Ada has ended two environments, and Bob has ended one and is using another."""
    settings = {"resource_classes": CLASSES, "kubernetes.pods": PODS, "warm_pools.enabled": False}
    with Daemon(settings=settings) as daemon:
        for user, thread, options in [("ada", "t1", {}), ("ada", "t2", PAID), ("bob", "t2", {})]:
            daemon.client.destroy_environment(daemon.create(user, thread, **options))
        daemon.create("bob", "t3", **PAID)
        yield daemon


@pytest.mark.parametrize(
    ("group_by", "runs"),
    [
        ("user", {"ada": 2, "bob": 1}),
        ("thread", {"t1": 1, "t2": 2}),
        ("plan", {"": 2, "pro": 1}),
        ("resource_class", {"paid": 1, "small": 2}),
    ],
)
def test_usage_is_totalled_by_each_dimension(service, group_by, runs):
    groups = service.client.admin(routes.USAGE_SUMMARY, group_by=group_by).groups
    assert {each.key: each.runs for each in groups} == runs


def test_environments_are_found_by_user_class_and_time(service):
    def found(**query):
        page = service.client.admin(routes.ENVIRONMENTS, **query)
        return [f"{each.user_id} {each.thread_id}" for each in page.environments]

    [newest] = service.client.list_all_environments(limit=1).environments
    assert found(user_id="ada") == ["ada t2", "ada t1"]
    assert found(resource_class="paid") == ["bob t3", "ada t2"]
    assert found(created_after=newest.created_at) == ["bob t3"]
    assert found(created_before=newest.created_at, user_id="bob") == ["bob t2"]


def test_classes_are_shown_with_their_limits_plans_and_backends(service):
    classes = service.client.admin(routes.RESOURCE_CLASSES).resource_classes
    assert [(e.name, e.cpu, e.memory_bytes / 2**30, e.plans, e.backends) for e in classes] == [
        ("far", 1, 2, None, []),
        ("paid", 2, 3, ["max", "pro"], ["local"]),
        ("small", 1, 2, None, ["local"]),
    ]


def test_a_class_is_shown_with_the_nodes_that_its_pods_go_to(service):
    far, _, small = service.client.admin(routes.RESOURCE_CLASSES).resource_classes
    assert (far.node_selector, small.node_selector) == ({"zone": "a", "pool": "gpu"}, {"zone": "a"})
    assert far.tolerations == PODS["tolerations"]


def test_the_counts_agree_with_what_happened(service):
    admin = service.client.admin
    [backend], stats = admin(routes.BACKENDS).backends, admin(routes.STATS)
    assert (backend.healthy, backend.drain, backend.active_envs) == (True, False, 1)
    assert (stats.environments, stats.reserved_cpu) == ({"RUNNING": 1}, 2)
    stored = admin(routes.STORAGE_STATS)
    assert (stored.environments, stored.pending_usage, stored.object_storage.status) == (4, 3, "ok")


def test_a_dry_run_of_cleanup_stops_nothing(service):
    report = service.client.admin(routes.CLEANUP, older_than_seconds=0, dry_run=True)
    running = service.client.list_all_environments(state=State.RUNNING).environments
    assert [each.environment_id for each in running] == report.idle != []


def test_metrics_have_the_labels_that_dashboards_select_by(service):
    expected = {
        "active_environments": {"state", "backend_type", "resource_class"},
        "create_environment_total": {"status", "backend_type", "resource_class"},
        "backend_health": {"backend_type", "backend_id"},
        "backend_active_environments": {"backend_type", "backend_id", "state"},
        "storage_operations_total": {"operation", "status"},
        "object_storage_operations_total": {"operation", "status"},
        "object_storage_bytes_total": {"direction", "status"},
    }
    labels = {
        sample.name.removeprefix("exec_service_"): set(sample.labels)
        for family in text_string_to_metric_families(service.http.get("/metrics").text)
        for sample in family.samples
    }
    assert {name: labels.get(name) for name in expected} == expected


def test_usage_can_be_polled_only_with_the_right_token(service):
    with SyncComputeClient(service.url, service.secret, "another") as mistaken:
        assert (mistaken.check_ready(), mistaken.check_poll_available()) == (True, False)
    assert service.client.check_poll_available()


def test_a_form_is_no_way_to_upload(service):
    answer = service.http.post("/tools/upload_file", files={"file": b"x"})
    assert refusal(answer)[:2] == (400, "InvalidRequest")
