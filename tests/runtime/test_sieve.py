"""The sieve may keep any file, and must keep each that the search by lines says anything of."""

import os

from hypothesis import given
from hypothesis import strategies as st

from runtime.agent.files import sieve
from runtime.agent.files.lines import Binary, LineSearch, Unsearchable

PIECES = [
    b"a",
    b"b",
    b"ab",
    b" ",
    b"\n",
    b"\r\n",
    b"\0",
    b"\xff\xfe",
    b"\xef\xbb\xbf",
    b"\xe9",
    "é".encode(),
]
ATOMS = [
    "a",
    "b",
    " ",
    "é",
    ".",
    "^",
    "$",
    r"\b",
    r"\B",
    r"\s",
    r"\w+",
    "a*",
    "[ab]",
    "[^a]",
    "(?!\\s)",
    "|",
    r"\s*+",
]


@given(
    st.lists(st.sampled_from(PIECES), max_size=8).map(b"".join),
    st.lists(st.sampled_from(ATOMS), min_size=1, max_size=3).map("".join),
    st.booleans(),
)
def test_no_file_that_matters_is_ruled_out(tmp_path_factory, content, pattern, regex):
    (file := tmp_path_factory.getbasetemp() / "sieved").write_bytes(content)
    try:
        matters = bool([*LineSearch(pattern, regex).in_file(os.open(file, os.O_RDONLY))])
    except (Binary, Unsearchable):
        matters = True
    assert sieve.Sieve(pattern, regex).may_matter(None, file) >= matters


def test_a_match_across_two_blocks_is_found_and_a_file_without_one_is_ruled_out(tmp_path):
    for gap in range(8):
        (file := tmp_path / "large").write_bytes(b"x" * (sieve._BLOCK_BYTES - gap) + b"needle\n")
        assert sieve.Sieve("needle", False).may_matter(None, file)
        assert not sieve.Sieve("needles", False).may_matter(None, file)
    file.write_text("hay\nstack\n")
    assert not sieve.Sieve(r"^hay\w", True).may_matter(None, file)


def test_a_pattern_that_could_backtrack_over_line_ends_is_left_to_the_search_by_lines(tmp_path):
    (file := tmp_path / "blank").write_text("\n" * 10)
    assert not sieve.Sieve(r" *x", True).may_matter(None, file)
    assert sieve.Sieve(r"\s*x", True).may_matter(None, file)
