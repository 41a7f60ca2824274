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
    """The keys of replaced versions that nobody has heard of, until they are deleted."""

    def absorb(self, uploaded: Mapping[str, Artifact], gone: Iterable[str]) -> None:
        self.withdrawn = self.withdrawn_after(uploaded, gone)
        for path in (*uploaded, *gone):
            old = self.artifacts.pop(path, None)
            revision = old.artifact_id.partition("-")[2] if old else ""
            if old and revision and int(revision) > self.told_revision:
                self.needless.append(old.object_key)
        self.artifacts |= uploaded

    def withdrawn_after(self, uploaded: Mapping[str, Artifact], gone: Iterable[str]) -> list[str]:
        back = {each.lineage for each in uploaded.values()}
        newly = [self.artifacts[path].lineage for path in gone if path in self.artifacts]
        return [each for each in (*self.withdrawn, *newly) if each not in back][-_MAX_WITHDRAWN:]
