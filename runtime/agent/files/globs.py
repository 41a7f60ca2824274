"""Matches relative paths against glob patterns."""

from __future__ import annotations

import fnmatch
import re
from functools import lru_cache

from gateway_client.contract.errors import InvalidRequest

_Rest = tuple[str, ...]
"""The segments of a pattern that are still to be matched."""

_MAX_ALTERNATIVES = 256
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")


class Glob:
    """What is left of a pattern inside one folder. A step into a folder takes constant time."""

    def __init__(self, rests: frozenset[_Rest]) -> None:
        self._rests = rests
        last = [rest[0] for rest in rests if len(rest) == 1]
        self._names = set(last)
        self._patterns = [re.compile(fnmatch.translate(each)).match for each in last]
        self.matches_any = not {"*", "**"}.isdisjoint(last)

    def matches(self, name: str) -> bool:
        """Whether a file of this name matches."""
        for pattern in self._patterns:
            if pattern(name):
                return True
        return name in self._names

    def below(self, name: str) -> Glob | None:
        """What is left inside the folder of this name, or None if nothing there can match."""
        stayed = [rest for rest in self._rests if rest[0] == "**"]
        moved = [
            rest[1:]
            for rest in self._rests
            if rest[1:] and (rest[0] == name or fnmatch.fnmatchcase(name, rest[0]))
        ]
        return _glob(_skip_stars(stayed + moved)) if stayed or moved else None


_glob = lru_cache(1024)(Glob)


def parse(pattern: str) -> Glob:
    """Raises InvalidRequest."""
    alternatives = [
        tuple(part for part in each.split("/") if part not in ("", "."))
        for each in _expand(pattern)
    ]
    if any(".." in parts for parts in alternatives):
        raise InvalidRequest("pattern: must not have a '..' segment; change path instead")
    return _glob(_skip_stars([parts for parts in alternatives if parts]))


def _expand(pattern: str) -> list[str]:
    expanded, pending = [], [pattern]
    while pending:
        each = pending.pop()
        if braces := _BRACES.search(each):
            head, tail = each[: braces.start()], each[braces.end() :]
            pending += [head + choice + tail for choice in braces[1].split(",")]
        else:
            expanded.append(each)
        if len(expanded) + len(pending) > _MAX_ALTERNATIVES:
            raise InvalidRequest(f"pattern: has more than {_MAX_ALTERNATIVES} alternatives")
    return expanded


def _skip_stars(rests: list[_Rest]) -> frozenset[_Rest]:
    """`**` may stand for no folder at all."""
    found = set()
    for rest in rests:
        found.add(rest)
        for index in range(len(rest) - 1):
            if rest[index] != "**":
                break
            found.add(rest[index + 1 :])
    return frozenset(found)
