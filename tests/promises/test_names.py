import pytest

from tests.promises.names import snapshots

SNAPSHOTS = snapshots()


@pytest.mark.parametrize("path", SNAPSHOTS, ids=lambda path: path.stem)
def test_no_public_name_changes_unnoticed(path):
    pinned, present = set(path.read_text().splitlines()), set(SNAPSHOTS[path])
    assert sorted(pinned - present) == [], "promised, and now gone or changed"
    assert sorted(present - pinned) == [], "new; pin it with: scripts/test -s pin"
