import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway_client.contract.errors import InvalidRequest
from runtime.agent.files.globs import Glob


@pytest.mark.parametrize(
    ("pattern", "matching", "others"),
    [
        ("*.py", ["a.py", ".a.py"], ["d/a.py", "a.PY"]),
        ("**/*.py", ["a.py", "d/e/a.py"], ["a.py/b"]),
        ("d/**", ["d/a", "d/e/a"], ["d", "e/a"]),
        ("./*.{csv,t{s,x}v}", ["a.csv", "a.tsv"], ["a.txt"]),
        ("[id].tsx", ["[id].tsx", "i.tsx"], ["id.tsx"]),
    ],
)
def test_patterns(pattern, matching, others):
    glob = Glob(pattern)
    assert [path for path in matching + others if glob.matches(path.split("/"))] == matching


@given(
    st.lists(st.sampled_from(["a", "b", "*", "**"]), min_size=1, max_size=4),
    st.lists(st.sampled_from("ab"), min_size=1, max_size=4),
)
def test_no_folder_above_a_match_is_passed_over(parts, names):
    glob = Glob("/".join(parts))
    if glob.matches(names):
        assert all(glob.may_match_below(names[:depth]) for depth in range(len(names)))


@pytest.mark.parametrize("pattern", ["../*", "{a,b}" * 40])
def test_escapes_and_explosions_are_refused(pattern):
    with pytest.raises(InvalidRequest, match="pattern"):
        Glob(pattern)
