"""Matches relative paths against glob patterns."""

from __future__ import annotations

import fnmatch
import re

from gateway_client.contract.errors import InvalidRequest

_MAX_ALTERNATIVES = 256
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")


class Glob:
    def __init__(self, pattern: str) -> None:
        self._alternatives = [
            [part for part in each.split("/") if part not in ("", ".")] for each in _expand(pattern)
        ]
        if any(".." in parts for parts in self._alternatives):
            raise InvalidRequest("pattern: must not have a '..' segment; change path instead")

    def matches(self, names: list[str]) -> bool:
        return any(len(parts) in _reach(parts, names) for parts in self._alternatives)

    def may_match_below(self, names: list[str]) -> bool:
        return any(_reach(parts, names) - {len(parts)} for parts in self._alternatives)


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


def _reach(parts: list[str], names: list[str]) -> set[int]:
    """How many of `parts` can have been used up after `names`."""
    reached = _skip_stars(parts, {0})
    for name in names:
        live = [index for index in reached if index < len(parts)]
        stayed = {index for index in live if parts[index] == "**"}
        moved = {
            index + 1
            for index in live
            if parts[index] == name or fnmatch.fnmatchcase(name, parts[index])
        }
        reached = _skip_stars(parts, stayed | moved)
    return reached


def _skip_stars(parts: list[str], reached: set[int]) -> set[int]:
    """`**` may stand for no folder at all."""
    for index, part in enumerate(parts[:-1]):
        if part == "**" and index in reached:
            reached.add(index + 1)
    return reached
