"""Hides secrets in the parts of users' commands and output that are logged or stored."""

import re
from collections.abc import Iterable
from itertools import islice

HIDDEN = "[redacted]"
# A secret that begins this far before a cut, or ends this far after it, is still recognised.
_MARGIN = 256
# A shorter value would be found by chance.
_MIN_VALUE_LENGTH = 6
# Values are looked for in pieces, and only near the ends of a text, which bounds the work.
_PIECE, _MAX_PIECES, _WINDOW = 512, 256, 4096

_VALUE = r"""(?:"[^"]*"?|'[^']*'?|\S+)"""
_SENSITIVE = r"(?:token|secret|passw(?:or)?d|pwd|key|credential|authorization)[\w-]{0,40}"
# In a traceback, what follows KeyError is the very cause of the failure.
_SENSITIVE += "(?<!error)(?<!exception)"
# The first group of whichever pattern matches is kept, and the rest is hidden.
_SECRET_PATTERNS = re.compile(
    rf"""(?i:({_SENSITIVE}["']?\s*[=:]\s*)(?:(?:bearer|basic)\s+)?{_VALUE})"""
    rf"|(?i:(--?[\w-]{{0,40}}{_SENSITIVE}\s+|\bbearer\s+|\s(?:-u|--user)\s+){_VALUE})"
    rf"|(\b[A-Z_][A-Z0-9_]{{0,80}}=){_VALUE}"
    r"|(://)[^\s/@]+(?=@)"
    r"|()\b(?:sk-|gh[pousr]_|xox[abp]-|AKIA|ASIA|eyJ|hf_|mcp1\.)[\w.-]{8,}"
)


def redact(text: str, limit: int) -> str:
    """The start of `text`. It cuts after hiding, so that a secret across the cut is recognised."""
    return _hide_patterns(text[: limit + _MARGIN])[:limit]


def redact_end(text: str, limit: int) -> str:
    """The same for the end of `text`. A word that the cut divides may be a secret's rest."""
    margin, end = text[-limit - _MARGIN : -limit], text[-limit:]
    across = (
        m for m in _SECRET_PATTERNS.finditer(margin + end) if m.start() < len(margin) < m.end()
    )
    if cut := next(across, None):
        return HIDDEN + _hide_patterns(end[cut.end() - len(margin) :])
    return _hide_patterns(re.sub(r"\A\S*", "", end) if margin[-1:].strip() else end)


class KnownValues:
    """The values of a command's variables. If they have too many lines, no text is shown at all."""

    def __init__(self, values: Iterable[str]) -> None:
        lines = (line for value in values for line in value.splitlines())
        pieces = (line[at : at + _PIECE] for line in lines for at in range(0, len(line), _PIECE))
        wanted = (each for each in pieces if len(each) >= _MIN_VALUE_LENGTH)
        self._pieces = sorted(islice(wanted, _MAX_PIECES + 1), key=len, reverse=True)

    def head(self, text: str, limit: int) -> str:
        """The start of `text`, without these values or anything that looks like a secret."""
        window = self._hide(text[:_WINDOW])
        return redact(window[:-_PIECE] if len(text) > _WINDOW else window, limit)

    def tail(self, text: str, limit: int) -> str:
        """The same for its end."""
        window = self._hide(text[-_WINDOW:])
        return redact_end(window[_PIECE:] if len(text) > _WINDOW else window, limit)

    def _hide(self, text: str) -> str:
        if len(self._pieces) > _MAX_PIECES:
            return HIDDEN
        for piece in self._pieces:
            text = text.replace(piece, HIDDEN)
        return text


def first_line(source: str) -> str:
    """What may be shown of a command. What follows its first line is often a file's content."""
    return source.lstrip()[: 2**13].partition("\n")[0]


def _hide_patterns(text: str) -> str:
    return _SECRET_PATTERNS.sub(lambda m: m[m.lastindex or 0] + HIDDEN, text)
