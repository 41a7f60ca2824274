"""Decides, from the agent's list of files, what is a result, what is skipped and what is gone."""

import itertools
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gateway_client.contract import paths
from gateway_client.contract.environments import Artifact, InputObject, SkippedArtifact
from runtime.protocol.files import ScanEntry
from supervisor.objects.settings import ObjectStorageSettings

# A skip for one of these reasons leaves a result behind, so the caller must agree to it.
LOSSES = {
    "file_too_large": "is past the size limit for one artifact",
    "too_many_files": "is past the limit on the number of artifacts",
    "total_too_large": "is past the limit on the total size of artifacts",
    "path_too_long": "holds a path that is too long",
    "unreadable": "cannot be read",
    "changing": "was being rewritten",
}


@dataclass
class Survey:
    files: list[ScanEntry] = field(default_factory=list)
    skipped: list[SkippedArtifact] = field(default_factory=list)
    deleted: list[InputObject] = field(default_factory=list)
    withdrawn: list[str] = field(default_factory=list)
    """The paths that were published, and are gone."""

    def skip(self, path: str, reason: str) -> None:
        """Record that `path` is not stored, and why."""
        self.skipped.append(SkippedArtifact(logical_path=path, reason=reason))

    @property
    def losses(self) -> list[SkippedArtifact]:
        """The skips that leave a result behind."""
        return [each for each in self.skipped if each.reason in LOSSES]


def survey(
    roots: Sequence[str],
    entries: Iterable[ScanEntry],
    inputs: Sequence[InputObject],
    whole: bool,
    published: Collection[Artifact] = (),
) -> Survey:
    """Sort the entries of a scan of `roots`. `whole` is false if the list was cut short."""
    found = Survey()
    by_path = {item.mount_path: item for item in inputs}
    files: set[str] = set()
    unseen_below: set[str] = set()
    listed_as = {item.real_path: item.mount_path for item in inputs if item.original_path}
    listed_as |= {each.real_path: each.logical_path for each in published if each.original_path}
    for entry in _with_distinct_paths(entries, listed_as):
        if entry.kind == "file":
            files.add(entry.path)
        elif entry.kind not in ("not_found", "special_file") and not entry.is_archived:
            unseen_below.add(entry.real_path)
        item = by_path.get(entry.path)
        if item and item.read_only:
            # The link that the service made is nothing to report. A file in its place is.
            if entry.kind == "file":
                found.skip(entry.path, "read_only_input")
        elif entry.kind == "file":
            found.files.append(entry)
        else:
            found.skip(entry.path, entry.kind)
    if not whole:
        for root in roots:
            found.skip(root, "too_many_files")
        return found

    scanned = set(roots)

    def is_gone(path: str, real_path: str) -> bool:
        if path in files:
            return False
        seen_as = paths.escape_path(real_path)
        return paths.is_within_set(seen_as, scanned) and not paths.is_within_set(
            seen_as, unseen_below
        )

    found.deleted = [i for i in inputs if not i.read_only and is_gone(i.mount_path, i.real_path)]
    found.withdrawn = [a.logical_path for a in published if is_gone(a.logical_path, a.real_path)]
    return found


def apply_limits(
    found: Survey, limits: ObjectStorageSettings, published: Mapping[str, int] | None = None
) -> int:
    """Keep the smallest files, so that a partial collection saves as many as it can.

    `published` has the size of what is stored already, which stays unless it is replaced.
    Returns the room that is left.
    """
    sizes = dict(published or {})
    total = sum(sizes.values())
    candidates = sorted(found.files, key=lambda entry: entry.size - sizes.get(entry.path, 0))
    found.files = []
    for entry in candidates:
        growth = entry.size - sizes.get(entry.path, 0)
        if entry.size > limits.max_artifact_object_bytes:
            found.skip(entry.path, "file_too_large")
        elif len(sizes) >= limits.max_artifact_files and entry.path not in sizes:
            found.skip(entry.path, "too_many_files")
        elif total + growth > limits.max_artifact_total_bytes:
            found.skip(entry.path, "total_too_large")
        else:
            found.files.append(entry)
            sizes[entry.path], total = entry.size, total + growth
    return limits.max_artifact_total_bytes - total


def outermost(roots: Iterable[str]) -> list[str]:
    """The paths that do not lie inside another of them."""
    distinct = set(roots)
    return sorted(root for root in distinct if distinct.isdisjoint(paths.ancestors(root)))


def _with_distinct_paths(
    entries: Iterable[ScanEntry], listed_as: Mapping[str, str]
) -> Iterable[ScanEntry]:
    """Give each file a path of its own. `listed_as` maps real paths to those used earlier.

    An escaped or decomposed name can look the same as a plain name. The plain name then keeps the
    path, and the other gets a suffix such as `~1`.
    """

    def precedence(entry: ScanEntry) -> tuple[bool, bool, bool]:
        is_composed = unicodedata.is_normalized("NFC", entry.path)
        return entry.real_path not in listed_as, entry.escaped, not is_composed

    taken: set[str] = set()
    suffixes = itertools.count(1)
    for entry in sorted(entries, key=precedence):
        path = entry.path
        if entry.kind == "file":
            path = listed_as.get(entry.real_path, path)
            while (composed := unicodedata.normalize("NFC", path)) in taken:
                path = f"{entry.path}~{next(suffixes)}"
            taken.add(composed)
        if path == entry.path:
            yield entry
        else:
            original_path = paths.quote(entry.real_path)
            yield replace(entry, path=path, original_path=original_path)
