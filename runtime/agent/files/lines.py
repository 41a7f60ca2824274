"""Finds a pattern in the lines of one file, in bounded memory."""

from __future__ import annotations

import codecs
import io
import os
import re
from collections.abc import Iterator

_SHOWN_CHARACTERS = 1000
SAMPLE_BYTES = 8192
# A longer line is searched in windows. Each repeats the end of the one before, and the first half
# of that is only context for `^`, `\b` and lookbehind.
_WINDOW_CHARACTERS = 16 * 2**20
_OVERLAP_CHARACTERS = 2**16
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)

# These read an expression's text, and may only err toward "yes".
_LOOKS_AHEAD = re.compile(r"\(\?[=!>]|[*+?}]\+")
_SEES_THE_END = re.compile(r"\$|\\[bBZz]")
_MAY_BE_LONG = re.compile(r"[*+]|\{[\d,]*\d{3}|,\}|\}.*\{|\\[1-9]|\(\?P=", re.DOTALL)


class Binary(Exception):
    """The file is not text."""


class Unsearchable(Exception):
    """The file is text, and may have matches that were not found."""


class LineSearch:
    def __init__(self, pattern: str, regex: bool, window: int = _WINDOW_CHARACTERS) -> None:
        self._compiled = re.compile(pattern if regex else re.escape(pattern))
        self._window = window
        self._overlap = min(_OVERLAP_CHARACTERS, window // 2)
        self._is_ascii = pattern.isascii()
        self._looks_ahead = regex and bool(_LOOKS_AHEAD.search(pattern))
        self._sees_the_end = regex and bool(_SEES_THE_END.search(pattern))
        self._fits_overlap = not (self._looks_ahead or (regex and _MAY_BE_LONG.search(pattern)))

    def in_file(self, fd: int) -> Iterator[tuple[int, str]]:
        """Each matching line's number and text. It closes `fd`.

        Unsearchable may come after some matches.
        """
        with open(fd, encoding="utf-8-sig", errors="replace", newline="\n") as file:
            _require_text(os.pread(fd, SAMPLE_BYTES, 0))
            number, is_complete = 0, True
            while piece := file.readline(self._window):
                number += 1
                if len(piece) < self._window or piece.endswith("\n"):
                    found = self._compiled.search(piece.removesuffix("\n").removesuffix("\r"))
                    text = _around(found) if found else None
                    is_certain = self._is_ascii or self._can_match_in(piece)
                else:
                    text, is_certain = self._in_long_line(file, piece)
                if text is not None:
                    yield number, text
                elif not is_certain:
                    is_complete = False
        if not is_complete:
            raise Unsearchable

    def _in_long_line(self, file: io.TextIOWrapper, window: str) -> tuple[str | None, bool]:
        """Read the rest of the line. Return the match's text, and whether None can be believed."""
        text, start, is_last, is_certain = None, 0, False, self._fits_overlap
        while True:
            is_certain &= self._can_match_in(window)
            found = self._compiled.search(window, start) if text is None else None
            if found and (is_last or self._holds_whatever_follows(found)):
                text = _around(found)
            if is_last:
                return text, is_certain
            window, start, found = window[-self._overlap :], self._overlap // 2, None
            window += file.readline(self._window)
            if is_last := len(window) < self._overlap + self._window or window.endswith("\n"):
                window = window.removesuffix("\n").removesuffix("\r")

    def _holds_whatever_follows(self, found: re.Match[str]) -> bool:
        # The window's last character may be the start of the line's end.
        is_at_end = found.end() >= len(found.string) - found.string.endswith("\r")
        return not (self._looks_ahead or (is_at_end and self._sees_the_end))

    def _can_match_in(self, text: str) -> bool:
        """Latin-1 and GBK agree with UTF-8 only on ASCII. Other bytes were replaced."""
        return self._is_ascii or "\ufffd" not in text


def _require_text(sample: bytes) -> None:
    if sample.startswith(_WIDE_MARKS):
        raise Unsearchable
    if b"\0" not in sample:
        return
    # Without its mark, UTF-16 in the Latin alphabet has a NUL as every other byte.
    sparse, dense = sorted((sample[::2].count(0), sample[1::2].count(0)))
    raise Unsearchable if not sparse and dense * 3 > len(sample) else Binary


def _around(found: re.Match[str]) -> str:
    is_early = found.end() <= _SHOWN_CHARACTERS
    start = 0 if is_early else max(found.start() - _SHOWN_CHARACTERS // 10, 0)
    return found.string[start : start + _SHOWN_CHARACTERS]
