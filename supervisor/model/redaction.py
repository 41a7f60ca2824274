"""Hides secrets in the parts of users' commands and output that are logged or stored."""

import re
from collections.abc import Iterable

HIDDEN = "[redacted]"
# A secret that begins this far before a cut, or ends this far after it, is still recognised.
_MARGIN = 256
# A shorter value would be found by chance.
_MIN_VALUE_LENGTH = 6

_VALUE = r"""(?:"[^"]*"?|'[^']*'?|\S+)"""
_SENSITIVE = r"(?:token|secret|passw(?:or)?d|pwd|key|credential|authorization)[\w-]{0,40}"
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
    """The same for the end of `text`."""
    # What lies in the margin may be the rest of a secret, so it is never shown.
    margin, end = text[-limit - _MARGIN : -limit], text[-limit:]
    across = (
        m for m in _SECRET_PATTERNS.finditer(margin + end) if m.start() < len(margin) < m.end()
    )
    if cut := next(across, None):
        return HIDDEN + _hide_patterns(end[cut.end() - len(margin) :])
    return _hide_patterns(end)


def hide_values(text: str, values: Iterable[str]) -> str:
    """Hide each line of these values, wherever it is in `text`."""
    lines = {line for value in values for line in value.splitlines()}
    for line in sorted(lines, key=len, reverse=True):
        if len(line) >= _MIN_VALUE_LENGTH:
            text = text.replace(line, HIDDEN)
    return text


def first_line(source: str) -> str:
    """What may be shown of a command. What follows its first line is often a file's content."""
    return source.lstrip()[: 2**13].partition("\n")[0]


def _hide_patterns(text: str) -> str:
    return _SECRET_PATTERNS.sub(lambda m: m[m.lastindex or 0] + HIDDEN, text)
