import os
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway_client.contract import paths
from runtime.agent import confine, file_jobs
from runtime.agent.files.unlinked import Unlinked
from runtime.protocol.files import HashTree


def page_of(folder, offset, limit, with_folders=False):
    call = HashTree(path="/workspace", offset=offset, limit=limit, with_folders=with_folders)
    view = Unlinked(str(folder.parent), folder.name)
    return [each.path for each in file_jobs._hash(view, call).files]


@pytest.mark.parametrize(("with_folders", "count"), [(False, 8), (True, 11)])
def test_a_page_of_hashes_can_begin_at_any_entry(tmp_path, with_folders, count):
    for name in ("b/c", "e"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("a", "b/a", "b/c/a", "b/c/b", "b/d", "d", "f"):
        (tmp_path / name).touch()
    (tmp_path / "c").symlink_to("a")
    whole = page_of(tmp_path, 0, 100, with_folders)
    assert len(whole) == count
    for offset in range(count + 2):
        assert page_of(tmp_path, offset, 3, with_folders) == whole[offset : offset + 3]


def test_a_page_of_hashes_does_not_stat_the_files_of_earlier_pages(tmp_path):
    def stats_for(offset):
        with mock.patch("os.lstat", wraps=os.lstat) as lstat:
            assert page_of(tmp_path, offset, 1) == [f"/workspace/{offset:03}"]
        return lstat.call_count

    for number in range(200):
        (tmp_path / f"{number:03}").touch()
    assert stats_for(100) == stats_for(10)


def test_a_percent_sign_in_a_new_name_does_not_list_its_folder():
    view = mock.Mock(**{"exists.return_value": False, "names_in.return_value": []})
    assert confine.respell("/100%/a%20b", view) == "/100%/a%20b"
    assert view.names_in.call_count == 0


@given(st.binary(min_size=1).map(os.fsdecode) | st.sampled_from(["%2e", "..%2f", "\\", "\x7f"]))
def test_every_escaped_name_leads_to_its_file(name):
    name = name.replace("/", "_")
    view = mock.Mock(exists=f"/{name}".__eq__, **{"names_in.return_value": [name]})
    assert confine.respell(f"/{paths.escape_name(name)}", view) == f"/{name}"
