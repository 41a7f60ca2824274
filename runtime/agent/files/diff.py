"""Describes a replacement as a unified diff.

The places that change are known, so this takes linear time, where difflib can take minutes.
"""

from __future__ import annotations

import io

MAX_DIFF_BYTES = 64 * 1024


def replacement_diff(path: str, content: bytes, old: bytes, new: bytes) -> str:
    output = bytearray(f"--- {path}\n+++ {path}\n".encode())
    position = lines_passed = shift = 0
    while (found := content.find(old, position)) >= 0 and len(output) < MAX_DIFF_BYTES:
        start = max(content.rfind(b"\n", position, found) + 1, position)
        end = _end_of_touched_lines(content, found, old)
        lines_passed += content.count(b"\n", position, start)
        before = io.BytesIO(content[start:end]).readlines()
        after = io.BytesIO(content[start:end].replace(old, new)).readlines()
        output += _hunk(before, after, lines_passed, shift)
        lines_passed += len(before)
        shift += len(after) - len(before)
        position = end
    return output[:MAX_DIFF_BYTES].decode(errors="replace")


def _end_of_touched_lines(content: bytes, found: int, old: bytes) -> int:
    """The end of the line after this match, and after any that begin before that end."""
    end = 0
    while True:
        after_match = found + len(old)
        if after_match >= end:
            end = content.find(b"\n", after_match) + 1 or len(content)
        found = content.find(old, after_match, end + len(old) - 1)
        if found < 0:
            return end


def _hunk(before: list[bytes], after: list[bytes], lines_passed: int, shift: int) -> bytes:
    same_tail = _common_length(before[::-1], after[::-1])
    before, after = before[: len(before) - same_tail], after[: len(after) - same_tail]
    same_head = _common_length(before, after)
    before, after = before[same_head:], after[same_head:]
    if not before and not after:
        return b""
    lines_passed += same_head
    old_range = (lines_passed + bool(before), len(before))
    new_range = (lines_passed + shift + bool(after), len(after))
    lines = [b"-" + line for line in before] + [b"+" + line for line in after]
    return b"@@ -%d,%d +%d,%d @@\n" % (*old_range, *new_range) + b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
        for line in lines
    )


def _common_length(left: list[bytes], right: list[bytes]) -> int:
    differences = (index for index, pair in enumerate(zip(left, right)) if pair[0] != pair[1])
    return next(differences, min(len(left), len(right)))
