"""What the models that both sides check requests with do not let through."""

import pytest
from pydantic import ValidationError

from gateway_client.contract.fields import as_request_error
from gateway_client.contract.tools import TOOLS
from tests.harness.requests import SOUND_FIELDS

MODELS = {tool.name: tool.request for tool in TOOLS}


def refusal_of(tool, **fields):
    sound = {"environment_id": "env_1"} | SOUND_FIELDS[tool] if tool in SOUND_FIELDS else {}
    MODELS[tool].model_validate(sound)
    with pytest.raises(ValidationError) as refusal:
        MODELS[tool].model_validate(sound | fields)
    return as_request_error(refusal.value)


def inputs(*mount_paths):
    item = {"object_key": "k", "sha256": "0" * 64, "size_bytes": 1}
    return [item | {"mount_path": path} for path in mount_paths]


@pytest.mark.parametrize("field", ["image", "cpu", "memory", "pod_spec", "mounts", "host_path"])
def test_a_create_cannot_describe_its_own_sandbox(field):
    assert refusal_of("create_environment", **{field: "1"}).message == (
        f"{field}: is not a known name"
    )


@pytest.mark.parametrize("tool", ["upload_file", "download_file"])
def test_a_transfer_cannot_name_a_file_of_the_host(tool):
    assert refusal_of(tool, local_path="/tmp/f").message == "local_path: is not a known name"


def test_every_field_that_holds_a_path_is_checked_as_one():
    escape = "/workspace/../etc"
    values = dict.fromkeys(("path", "remote_path", "cwd", "source", "destination"), escape)
    values |= {name: [escape] for name in ("output_paths", "default_output_paths", "removed_paths")}
    values["input_objects"] = inputs(escape)
    codes = {
        (tool, field): refusal_of(tool, **{field: values[field]}).code
        for tool in ("create_environment", *SOUND_FIELDS)
        for field in values.keys() & MODELS[tool].model_fields.keys()
    }
    assert {field for _, field in codes} == values.keys()
    assert {place for place, code in codes.items() if code != "InvalidPath"} == set()


@pytest.mark.parametrize("tool", ["create_environment", "add_inputs"])
@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (inputs("/workspace/a", "/workspace/a"), "two inputs"),
        (inputs("/workspace/\xe9", "/workspace/e\u0301"), "two inputs"),
        (inputs("/workspace/a/b", "/workspace/a.txt", "/workspace/a"), "also the folder"),
        ([inputs("/threads/t2/f")[0] | {"read_only": False}], "read_only cannot be false"),
    ],
    ids=["the same", "the same once normalised", "a file as a folder", "a writable thread"],
)
def test_inputs_that_contradict_each_other_or_their_root_are_refused(tool, given, cause):
    error = refusal_of(tool, input_objects=given)
    assert (error.status, cause in error.message) == (400, True)
