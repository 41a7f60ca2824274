import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.agent.files.diff import MAX_DIFF_BYTES, replacement_diff


def texts(least, most):
    return st.text("ab\n", min_size=least, max_size=most).map(str.encode)


@settings(max_examples=150)
@given(st.lists(texts(0, 6), min_size=2, max_size=4), texts(1, 3), texts(0, 3))
def test_patch_turns_the_old_file_into_the_new(tmp_path_factory, between, old, new):
    content, file = old.join(between), tmp_path_factory.getbasetemp() / "patched"
    file.write_bytes(content)
    diff = replacement_diff("f", content, old, new)
    if "@@" in diff:
        subprocess.run(["patch", "--silent", "--force", file], input=diff.encode(), check=True)
    assert file.read_bytes() == content.replace(old, new)


def test_a_long_diff_is_cut():
    assert len(replacement_diff("f", b"a\n" * 500_000, b"a", b"b")) == MAX_DIFF_BYTES
