"""What no cluster of the tests shows, since that one does not enforce NetworkPolicy."""

from ipaddress import ip_address, ip_network

import pytest
import yaml

from daemon.config import load_config
from tests.harness.installs import CHECKOUT

MANIFESTS = CHECKOUT / "deploy/local-k8s"
# Pods, Services and nodes of kind and k3d, a private network, and clouds' metadata.
CLOSED = ["10.244.0.5", "10.96.0.1", "10.42.0.5", "10.43.0.1", "172.18.0.2", "192.168.1.1"]
CLOSED += ["100.100.100.200", "169.254.169.254"]


def documents(name):
    return list(yaml.safe_load_all((MANIFESTS / f"{name}.yaml").read_text()))


def admits(rule, address):
    def holds(cidr):
        return ip_address(address) in ip_network(cidr)

    blocks = [peer["ipBlock"] for peer in rule["to"]]
    return any(holds(b["cidr"]) and not any(map(holds, b.get("except", ()))) for b in blocks)


@pytest.mark.parametrize(
    ("name", "is_public_open"), [("network-policy", True), ("network-policy.production", False)]
)
def test_a_policy_admits_dns_and_nothing_private(name, is_public_open):
    [policy] = documents(name)
    assert policy["metadata"] == {"name": "exec-sandboxes", "namespace": "exec-sandboxes"}
    dns, outside = policy["spec"].pop("egress")
    assert policy["spec"] == {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]}
    # In one peer, both selectors must match. In two, either would do.
    [peer] = dns["to"]
    assert peer == {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "kube-system"}},
        "podSelector": {"matchLabels": {"k8s-app": "kube-dns"}},
    }
    assert [(each["protocol"], each["port"]) for each in dns["ports"]] == [("UDP", 53), ("TCP", 53)]
    assert [address for address in CLOSED if admits(outside, address)] == []
    assert admits(outside, "203.0.113.7") == is_public_open


def test_the_role_changes_nothing_but_pods_and_reads_no_secret():
    [role] = [each for each in documents("rbac") if each["kind"].endswith("Role")]
    assert (role["kind"], role["metadata"]["namespace"]) == ("Role", "exec-sandboxes")
    rights = {(kind, verb) for r in role["rules"] for kind in r["resources"] for verb in r["verbs"]}
    changing = {right for right in rights if right[1] not in ("get", "list", "watch")}
    assert changing == {("pods", "create"), ("pods", "delete"), ("pods/exec", "create")}
    assert not {"secrets", "configmaps", "*"} & {kind for kind, _ in rights}


def test_the_manuals_config_loads(tmp_path):
    page = (CHECKOUT / "docs/kubernetes.md").read_text()
    example = page.partition("```yaml\n")[2].partition("```")[0]
    (tmp_path / "config.yaml").write_text(f"{example}object_storage: {{backend: directory}}\n")
    secrets = dict.fromkeys(("EXECUTION_HMAC_SECRET", "EXECUTION_ADMIN_TOKEN"), "x" * 32)
    config = load_config(tmp_path / "config.yaml", secrets)
    options = config.resource_classes["gpu-small"].kubernetes.over(config.kubernetes.pods)
    assert (options.node_selector, len(options.tolerations)) == ({"pool": "gpu"}, 1)
