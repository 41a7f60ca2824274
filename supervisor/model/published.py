"""What an environment has published while it ran. Each version of a file is its own object."""

import hashlib
from collections.abc import Iterable, Mapping
from datetime import datetime

from pydantic import BaseModel, Field

from gateway_client.contract.environments import MAX_INPUT_OBJECTS, Archive, Artifact


class Published(BaseModel):
    revision: int = 0
    """That of the latest sync that had something to upload. It ends the ids of its artifacts."""
    told_revision: int = 0
    """A caller may hold the key of any version up to this one, so those are never deleted."""
    serial: int = 0
    """Counts the lists that were written to the store. One with a higher number is newer."""
    artifacts: dict[str, Artifact] = Field(default_factory=dict)
    """The latest version, by path."""
    archives: dict[str, Archive] = Field(default_factory=dict)
    """The latest version, by root."""
    withdrawn: list[str] = Field(default_factory=list)
    """The lineages of files that are gone."""
    deleted: list[str] = Field(default_factory=list)
    """The inputs that were gone at the latest sync that stored everything else."""
    needless: list[str] = Field(default_factory=list)
    """Keys to delete: of replaced versions that were never reported, and of unfinished uploads."""
    generations: dict[str, int] = Field(default_factory=dict)
    """By path: how often an input has taken a result's place. Each time begins a new lineage."""

    def lineage(self, sandbox_id: str, path: str) -> str:
        """The id that every published version of one file, or of one archive, begins with."""
        identity = f"{sandbox_id}{self.generations.get(path, '')}{path}".encode()
        return f"art_{hashlib.sha256(identity).hexdigest()[:32]}"

    def disown(self, path: str, was_withdrawn: bool) -> None:
        """The caller has replaced or removed it, so what is there next is not its next version."""
        if (old := self.artifacts.pop(path, None)) or was_withdrawn:
            self.generations[path] = self.generations.get(path, 0) + 1
            self._release(old)

    def revision_at(self, moment: datetime) -> int:
        """Revisions follow the clock, so that a restored database never gives one out again."""
        return max(self.revision + 1, int(moment.timestamp() * 10**6))

    def plan(self, keys: Iterable[str], now: datetime) -> str:
        """Begin a revision, and return its suffix."""
        self.revision = self.revision_at(now)
        self.needless += [f"{key}-{self.revision}" for key in keys]
        return f"-{self.revision}"

    def reported(self) -> dict[str, Artifact]:
        """The artifacts that `sync_outputs` has returned to a caller."""
        return {path: each for path, each in self.artifacts.items() if self._is_reported(each)}

    def absorb(
        self, uploaded: Mapping[str, Artifact], gone: Iterable[str], archives: Mapping[str, Archive]
    ) -> None:
        """Record the result of one collection."""
        self.withdrawn = self.withdrawn_after(uploaded, gone)
        for path in (*uploaded, *gone):
            self._release(self.artifacts.pop(path, None))
        for root in archives:
            self._release(self.archives.get(root))
        self.artifacts |= uploaded
        self.archives |= archives
        wanted = {each.object_key for each in self.versions()}
        self.needless = [key for key in self.needless if key not in wanted]

    def discard(self, artifact_paths: Iterable[str], roots: Iterable[str]) -> None:
        """As if these had never been synced."""
        for path in artifact_paths:
            self._release(self.artifacts.pop(path))
        for root in roots:
            self._release(self.archives.pop(root))

    def keep_all(self) -> None:
        """For a row that may be out of date: any object may have been reported since."""
        self.needless = []
        self.revision = max([self.revision, *map(_revision_of, self.versions())])
        self.told_revision = self.revision

    def versions(self) -> list[Artifact | Archive]:
        """The latest version of every artifact and archive."""
        return [*self.artifacts.values(), *self.archives.values()]

    def withdrawn_after(self, uploaded: Mapping[str, Artifact], gone: Iterable[str]) -> list[str]:
        """What `withdrawn` would be after `absorb`."""
        back = {each.lineage for each in uploaded.values()}
        newly = [self.artifacts[path].lineage for path in gone if path in self.artifacts]
        return [each for each in (*self.withdrawn, *newly) if each not in back][-MAX_INPUT_OBJECTS:]

    def _release(self, version: Artifact | Archive | None) -> None:
        if version and not self._is_reported(version):
            self.needless.append(version.object_key)

    def _is_reported(self, version: Artifact | Archive) -> bool:
        return _revision_of(version) <= self.told_revision


def _revision_of(version: Artifact | Archive) -> int:
    return int(version.artifact_id.partition("-")[2] or 0)
