import io
import tarfile

import pytest

from gateway_client import errors
from gateway_client.contract import archives
from gateway_client.filestore.archive_index import index_of
from gateway_client.storage.archive_merge import Merge
from tests.harness.steps import calls_in


def header(name, kind=tarfile.DIRTYPE, **fields):
    info = tarfile.TarInfo(name)
    info.type = kind
    for field, value in fields.items():
        setattr(info, field, value)
    return info


def indexed(*headers, cut=0):
    content = b"".join(archives.pack((each, None) for each in headers))
    return index_of(archives.read(io.BytesIO(content[: len(content) - cut])))


def test_an_empty_archive_and_the_longest_names_can_be_read():
    name = "/".join(["\udcff" * 199] * 20)
    assert indexed() == {}
    assert list(indexed(header(name, tarfile.SYMTYPE, linkname="t" * 4095))) == [name]


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        ([header("a/../b")], "not a path inside"),
        ([header("a", tarfile.LNKTYPE, linkname="b")], "not a folder, a file or"),
        ([header("a", tarfile.CHRTYPE)], "not a folder, a file or"),
        ([header("a"), header("a")], "twice"),
        ([header("a", pax_headers={"comment": "x" * 2**20})], "too long"),
    ],
)
def test_an_archive_that_no_agent_would_make_is_refused(headers, cause):
    with pytest.raises(errors.InputObjectCorrupt, match=cause):
        indexed(*headers)


def test_an_archive_that_is_cut_short_is_refused():
    with pytest.raises(errors.InputObjectCorrupt):
        indexed(header("a"), cut=4)


def test_a_merge_does_not_compare_each_member_with_each_covered_path():
    def calls_for(count):
        names = [f"d/{number}" for number in range(count)]
        base, stored = (b"".join(archives.pack((header(n), None) for n in names)) for _ in "12")
        sides = (io.BytesIO(base), io.BytesIO(stored), None)
        assert [info.name for info, _ in Merge(*sides, names[::2]).members()] == names[1::2]
        return calls_in(Merge, *sides, names[::2])

    assert calls_for(500) <= 10 * calls_for(50)
