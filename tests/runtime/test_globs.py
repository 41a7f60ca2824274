import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway_client.contract.errors import InvalidRequest
from runtime.agent.files.globs import parse


def matches(pattern, names):
    glob = parse(pattern)
    for name in names[:-1]:
        glob = glob and glob.below(name)
    return bool(glob and glob.matches(names[-1]))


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
    assert [path for path in matching + others if matches(pattern, path.split("/"))] == matching


@given(
    st.lists(st.sampled_from(["a", "b", "*", "**"]), min_size=1, max_size=4),
    st.lists(st.sampled_from("ab"), min_size=1, max_size=4),
)
def test_a_match_agrees_with_a_regular_expression(parts, names):
    forms = {"*": "./", "**": "(./)*"}
    last = {"*": "./", "**": "(./)+"}.get(parts[-1], f"{parts[-1]}/")
    expression = "".join(forms.get(part, f"{part}/") for part in parts[:-1]) + last
    assert matches("/".join(parts), names) == bool(re.fullmatch(expression, "/".join(names) + "/"))


@pytest.mark.parametrize("pattern", ["../*", "{a,b}" * 40])
def test_escapes_and_explosions_are_refused(pattern):
    with pytest.raises(InvalidRequest, match="pattern"):
        parse(pattern)
