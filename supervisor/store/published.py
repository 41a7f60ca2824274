"""What an environment has published while it ran. Each version of a file is its own object."""

from collections.abc import Iterable, Mapping

from pydantic import BaseModel, Field

from gateway_client.contract.environments import Artifact

_MAX_WITHDRAWN = 10_000


class Published(BaseModel):
    revision: int = 0
    """That of the latest sync that had something to upload. It ends the ids of its artifacts."""
    told_revision: int = 0
    """A caller may hold the key of any version up to this one, so those are never deleted."""
    artifacts: dict[str, Artifact] = Field(default_factory=dict)
    """The latest version, by path."""
    withdrawn: list[str] = Field(default_factory=list)
    """The lineages of files that are gone."""
    needless: list[str] = Field(default_factory=list)
    """Keys to delete: of replaced versions that nobody has heard of, and of unfinished uploads."""
    generations: dict[str, int] = Field(default_factory=dict)
    """By path: how often an input has taken a result's place. Each time begins a new lineage."""

    def disown(self, path: str) -> None:
        """The caller has replaced or removed it, so what is there next is not its next version."""
        if old := self.artifacts.pop(path, None):
            self.generations[path] = self.generations.get(path, 0) + 1
            if not self._is_told(old):
                self.needless.append(old.object_key)

    def plan(self, keys: Iterable[str]) -> str:
        """Begin a revision, and return its suffix."""
        self.revision += 1
        self.needless += [f"{key}-{self.revision}" for key in keys]
        return f"-{self.revision}"

    def told_hashes(self) -> dict[str, str]:
        return {path: each.sha256 for path, each in self.artifacts.items() if self._is_told(each)}

    def absorb(self, uploaded: Mapping[str, Artifact], gone: Iterable[str]) -> None:
        self.withdrawn = self.withdrawn_after(uploaded, gone)
        for path in (*uploaded, *gone):
            if (old := self.artifacts.pop(path, None)) and not self._is_told(old):
                self.needless.append(old.object_key)
        self.artifacts |= uploaded
        wanted = {each.object_key for each in uploaded.values()}
        self.needless = [key for key in self.needless if key not in wanted]

    def withdrawn_after(self, uploaded: Mapping[str, Artifact], gone: Iterable[str]) -> list[str]:
        back = {each.lineage for each in uploaded.values()}
        newly = [self.artifacts[path].lineage for path in gone if path in self.artifacts]
        return [each for each in (*self.withdrawn, *newly) if each not in back][-_MAX_WITHDRAWN:]

    def _is_told(self, artifact: Artifact) -> bool:
        return int(artifact.artifact_id.partition("-")[2] or 0) <= self.told_revision
