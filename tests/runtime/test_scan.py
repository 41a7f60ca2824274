import os
from unittest import mock

from gateway_client.contract import paths
from runtime.agent.files.scan import Scan


def test_a_folder_is_not_listed_again_for_each_output_path_in_it(tmp_path, monkeypatch):
    def listings_for(count):
        scan = Scan([], True, {})
        with mock.patch("os.listdir", wraps=os.listdir) as listdir:
            found = [entry.path for file in files[:count] for entry in scan.entries(str(file))]
        assert found == [str(file) for file in files[:count]]
        return listdir.call_count

    monkeypatch.setattr(paths, "WORKSPACE", str(tmp_path))
    for name in ("OUTPUT_ROOTS", "WRITABLE_ROOTS", "TOOL_ROOTS"):
        monkeypatch.setattr(paths, name, (str(tmp_path),))
    files = [tmp_path / str(number) for number in range(20)]
    for file in files:
        file.touch()
    assert listings_for(20) == listings_for(2)
