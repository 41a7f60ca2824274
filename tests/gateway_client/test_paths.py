import contextlib
import os
import posixpath
from pathlib import Path
from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway_client.client.output_folder import OutputFolder
from gateway_client.contract import paths
from gateway_client.contract.errors import InvalidPath

PIECES = ["/", "/", ".", "..", "%2e", "%2E", "%2f", "%5c", "\\", "\0", "\n", "a", "é", " ", "%"]
tails = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)
any_paths = st.builds(str.__add__, st.sampled_from([*paths.TOOL_ROOTS, "", "/etc"]), tails)
file_names = (
    (st.binary(min_size=1, max_size=20).map(os.fsdecode) | tails)
    .map(lambda name: name.replace("/", "").replace("\0", ""))
    .filter(lambda name: name not in ("", ".", ".."))
)


@given(any_paths)
def test_an_accepted_path_is_normal_and_stays_in_its_root_however_it_is_decoded(path):
    with contextlib.suppress(InvalidPath):
        checked = paths.check_path(path)
        assert checked == posixpath.normpath(path) == paths.check_path(checked)
        decoded = posixpath.normpath(unquote(checked).replace("\\", "/"))
        assert paths.is_within(decoded, paths.TOOL_ROOTS)
        assert decoded.split("/")[1] == checked.split("/")[1]


@given(tails)
def test_an_accepted_object_key_stays_in_the_object_directory(key):
    with contextlib.suppress(InvalidPath):
        joined = posixpath.join("/objects", paths.check_object_key(key))
        assert posixpath.normpath(joined) == f"/objects/{key}"


@given(st.lists(file_names, min_size=1, max_size=3))
def test_any_name_that_a_command_can_make_has_a_spelling_that_passes(names):
    escaped = paths.escape_path("/".join(["/workspace", *names]))
    assert paths.check_path(escaped) == escaped
    assert escaped == "/".join(["/workspace", *map(paths.escape_name, names)])
    local = Path("/out", OutputFolder(Path("/out")).name_of(escaped))
    assert local.parts[:2] == ("/", "out") and len(local.parts) == 2 + len(names)


@pytest.mark.parametrize(
    "path", ["/workspace/a b/100%/结果+'x'.txt", "/tmp/-rf", "/__global__", "/threads/t/..."]
)
def test_ordinary_names_pass_unchanged(path):
    assert paths.check_path(path) == paths.check_path(path + "/") == paths.escape_path(path) == path


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("a.txt", "absolute"),
        ("/", "inside"),
        ("/workspace2/a", "inside"),
        ("/home/sandbox/a", "inside"),
        ("/workspace/../etc", "segment"),
        ("/workspace/%2e%2E/etc", "URL-encoded"),
        ("/workspace//a", "empty"),
        ("/workspace/a\\b", "backslash"),
        ("/workspace/a\0", "control"),
        ("/workspace/" + "é" * 2000, "longer"),
    ],
    ids=lambda value: ascii(value[:25]),
)
def test_a_bad_path_is_refused_with_its_cause(path, cause):
    with pytest.raises(InvalidPath, match=cause):
        paths.check_path(path)


def test_a_mount_path_is_normalised_and_names_a_file():
    assert paths.check_mount_path("/workspace/e\u0301") == "/workspace/\xe9"
    for path in ("/workspace", "/workspace/d/", "/threads/t1", "/tmp/a"):
        with pytest.raises(InvalidPath):
            paths.check_mount_path(path)


def test_a_prefix_covers_whole_segments():
    assert not "jobs/10/a".startswith(paths.check_key_prefix("jobs/1"))
