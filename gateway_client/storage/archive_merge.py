"""The three-way merge of workspace archives. It unpacks nothing."""

from collections.abc import Iterator, Sequence
from typing import IO

from gateway_client.contract import archives, paths
from gateway_client.filestore.archive_index import Index, Parts, index_of, is_folder, members_in


class Merge:
    """Merges `stored` and `new`, which were both made from `base`.

    A part that only one side changed comes from that side. If both changed it, both are kept,
    unless it is a cache.
    """

    def __init__(
        self,
        base: IO[bytes] | None,
        stored: IO[bytes] | None,
        new: IO[bytes] | None,
        covered: Sequence[str],
    ) -> None:
        """`new` describes only the paths in `covered`, where "" means everything."""
        self._stored, self._new = stored, new
        before, theirs, ours = (index_of(members_in(each)) for each in (base, stored, new))
        roots = set(covered)
        unseen = {} if "" in roots else before
        unseen = {n: d for n, d in unseen.items() if not paths.is_within_set(n, roots)}
        parts = Parts(before, theirs, ours)
        old, other, own = map(parts.split, (before, theirs, unseen | ours))
        # By name in the result, for the members of each side.
        self._from_stored = {name: name for name in theirs}
        self._from_new: dict[str, str] = {}
        self.conflicts: dict[str, str] = {}
        """The parts of `new` that could not have their place, and where they are instead."""
        taken = []
        for part in sorted(old.keys() | own.keys()):
            if own.get(part) in (old.get(part), other.get(part)):
                continue
            if other.get(part) == old.get(part):
                for name in other.get(part, {}).keys() - unseen.keys():
                    del self._from_stored[name]
                taken.append(part)
            elif part in own and part not in other:
                taken.append(part)
            elif part in own and not parts.is_cache(part):
                self.conflicts[part] = part
        kept = {name: theirs[name] for name in self._from_stored}
        folders = {folder for name in kept for folder in paths.ancestors(name)}
        for part in taken:
            members = {name: ours[name] for name in own.get(part, ()) if name in ours}
            if _is_obstructed(members, kept, folders):
                self.conflicts[part] = part
            else:
                self._from_new |= {name: name for name in members}
        aside = archives.conflict_folder()
        for part in self.conflicts:
            self.conflicts[part] = f"{aside}/{part}"
            self._from_new |= {name: f"{aside}/{name}" for name in own[part] if name in ours}
        self.changes_stored = bool(self._from_new) or len(self._from_stored) < len(theirs)

    def members(self) -> Iterator[archives.Member]:
        """Yield the members of the merged archive."""
        for source, names in ((self._stored, self._from_stored), (self._new, self._from_new)):
            for info, content in members_in(source):
                if info.name in names:
                    info.name = names[info.name]
                    yield info, content


def _is_obstructed(members: Index, kept: Index, folders: set[str]) -> bool:
    """Whether one side has a file or a link where the other needs a folder."""
    return any(
        (name in folders and not is_folder(digest))
        or any(not is_folder(kept[above]) for above in paths.ancestors(name) if above in kept)
        for name, digest in members.items()
    )
