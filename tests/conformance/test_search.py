"""What a search or a read cannot do is said, and the advice works."""

import re
from functools import partial

import pytest

from gateway_client import errors

pytestmark = [pytest.mark.reuses_env, pytest.mark.any_user]

ENCODED = r"""printf 'caf\351 id=7\n' > latin1; printf '\377\376i\0d\0=\0007\0' > utf16
for n in $(seq 10 21); do printf 'id=7\0\0\0' > bin$n; done"""
# `needle` lies across the end of the first 16 Mi characters.
LONG_LINE = "{ head -c 16777213 /dev/zero | tr '\\0' x; echo needle; echo dle; } > long"


def assert_skipped_files_are_named(grep):
    found = grep("id=7")
    assert [(each.path, each.line) for each in found.matches] == [("/workspace/latin1", 1)]
    assert (found.unreadable, found.more_unreadable) == (["/workspace/utf16"], 0)
    assert (found.binary_files[0], len(found.binary_files)) == ("/workspace/bin10", 10)
    assert found.more_binary_files == 2
    assert grep("café").unreadable == ["/workspace/latin1", "/workspace/utf16"]


def assert_a_long_line_is_one_line(grep):
    def lines(pattern, regex):
        found = grep(pattern, regex=regex)
        return [each.line for each in found.matches], found.unreadable

    assert grep("needle").matches[0].text.endswith("xneedle")
    assert lines("e", regex=False) == ([1, 2], [])
    assert lines("^dle", regex=True) == ([2], [])
    assert lines("nee$", regex=True) == ([], [])
    assert lines("^x+needle", regex=True) == ([], ["/workspace/long"])


def test_files_that_were_not_searched_are_named(client, env, sh):
    sh(ENCODED)
    assert_skipped_files_are_named(partial(client.grep_files, env))


def test_a_very_long_line_is_searched_as_one(client, env, sh):
    sh(LONG_LINE)
    assert_a_long_line_is_one_line(partial(client.grep_files, env))


def test_a_refused_read_advises_only_what_works(client, env, sh):
    sh(r"printf 'first\nsecond' > $'it\'s\377'; truncate -s 100M it*; printf '\0\n' > bin")
    sh("truncate -s 11M bin")
    with pytest.raises(errors.FileTooLarge) as long_line:
        client.read_file(env, "/workspace/it's%FF", offset=1)
    with pytest.raises(errors.NotText) as binary:
        client.read_file(env, "/workspace/bin")
    assert "download_file" not in long_line.value.message + binary.value.message
    [advice] = re.findall("`(.*)`", long_line.value.message)
    assert sh(advice).stdout.startswith("second\0")
