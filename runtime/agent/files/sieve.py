"""Rules files out of a search by looking at each as a whole, which is far faster than by lines.

It only ever errs toward keeping a file. `lines.LineSearch` then decides.
"""

from __future__ import annotations

import os
import re

from runtime.agent.files.lines import SAMPLE_BYTES

_BLOCK_BYTES = 2**20
_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
# What could match a line but not the whole text, or could run on over many lines.
_NEEDS_LINES = re.compile(
    r"\(\?(?!:|i\))|\\[AZzWDBs]|\$|\[\^|\[[^]]*\\|[*+?}]\+|\\[nrxuUN0-7]|\n|\r"
)


class Sieve:
    def __init__(self, pattern: str, regex: bool) -> None:
        self._buffer = bytearray(_BLOCK_BYTES)
        self._buffers = [self._buffer]
        self._is_ascii = pattern.isascii()
        is_literal = not regex or re.escape(pattern).replace("\\ ", " ") == pattern
        self._literal = pattern.encode(errors="surrogatepass") if is_literal else None
        can_take_text = not (is_literal or _NEEDS_LINES.search(pattern))
        self._expression = re.compile(pattern, re.MULTILINE) if can_take_text else None

    def may_matter(self, directory: int, name: str) -> bool:
        """False if the file is plain text that has no match."""
        buffer, literal = self._buffer, self._literal
        if literal is None and self._expression is None:
            return True
        try:
            fd = os.open(name, _FLAGS, dir_fd=directory)
            try:
                size = os.readv(fd, self._buffers)
                # UTF-16 and UTF-32 begin with a byte that UTF-8 never has, or have a NUL.
                if buffer.find(0, 0, min(size, SAMPLE_BYTES)) >= 0 or buffer[0] >= 0xFE:
                    return True
                if literal is None:
                    return size == _BLOCK_BYTES or self._is_in(buffer[:size])
                offset = 0
                while buffer.find(literal, 0, size) < 0 and (
                    self._is_ascii or buffer[:size].isascii()
                ):
                    if size < _BLOCK_BYTES:
                        return False
                    offset += size - len(literal)
                    size = os.preadv(fd, self._buffers, offset)
            finally:
                os.close(fd)
        except OSError:
            pass
        return True

    def _is_in(self, content: bytearray) -> bool:
        assert self._expression
        if not (self._is_ascii or content.isascii()):
            return True
        return bool(self._expression.search(content.decode("utf-8-sig", "replace")))
