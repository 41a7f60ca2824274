import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway_client.contract.signing import canonical_json, payload_hash, sign
from tests.harness.strategies import json_values

SECRET = "test-hmac-secret-for-unit-tests-only"
VECTORS = [
    (
        "/tools/execute_command",
        '{"auth_context":{"issued_at":1716500000,"nonce":"abc123def456","object_scope":'
        '{"read":["objects/in/data.csv"],"write_prefixes":["jobs/job_1/artifacts/"]},'
        '"user_id":"test_user"},"command":"echo hello","environment_id":"env_test123"}',
        "45957f2078d85c7c09bedfea3f000b6a42a8e01e039250644bb577321186035b",
        "06af87716e9c3ba83441362dad2faa543c5db19d1c47fb937cd2ffe29cee1d21",
    ),
    (
        "/tools/write_file",
        '{"auth_context":{"issued_at":1716500000,"nonce":"abc123def456","thread_id":"t1",'
        '"user_id":"test_user"},"content":"温度 é 🙂\\n","environment_id":"env_test123",'
        '"path":"/workspace/结果.txt"}',
        "f16a938dca1c6f52c514317728b36e69015be9328b03f326f7f77aaa3904cf21",
        "1e1492aa8bb1e8e066dfd09beb9d82e59b5e878486e63ca33499a2a1d5c8d3d9",
    ),
]


@pytest.mark.parametrize(("path", "text", "digest", "token"), VECTORS)
def test_the_published_vectors(path, text, digest, token):
    body = json.loads(text)
    assert canonical_json(body) == text.encode()
    body["auth_context"]["token"] = token
    assert payload_hash(body) == digest
    assert sign(SECRET, "POST", path, body) == token


def reversed_keys(value):
    if isinstance(value, dict):
        return {key: reversed_keys(value[key]) for key in reversed(value)}
    return [*map(reversed_keys, value)] if isinstance(value, list) else value


@given(json_values, st.sampled_from([None, 0, 2]), st.booleans())
def test_spacing_escapes_and_key_order_on_the_wire_are_free(value, indent, ensure_ascii):
    wire = json.dumps(reversed_keys(value), indent=indent, ensure_ascii=ensure_ascii)
    assert canonical_json(json.loads(wire)) == canonical_json(value)


@given(json_values)
def test_canonical_json_loses_nothing(value):
    assert json.loads(canonical_json(value)) == value


@pytest.mark.parametrize("value", [float("nan"), float("inf"), "\ud800"], ids=ascii)
def test_what_json_cannot_carry_is_not_signed(value):
    with pytest.raises(ValueError):
        canonical_json({"a": value})
