"""The `workdirs` section of the config."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from gateway_client.contract.errors import NotConfigured
from runtime.settings import ConfigPath, GiB, MiB, Settings, Size, size


class WorkdirSettings(Settings):
    root: ConfigPath | None = None
    """Holds every workdir. Unset, they are off."""
    claim: str | None = Field(default=None, pattern=r"^[-.a-z0-9]+$")
    """The ReadWriteMany claim, among the sandboxes, of the volume that is mounted at `root`.
    Unset, no Pod gets a workdir."""
    quota: Annotated[Size, Field(ge=MiB)] = size(10, GiB)
    """The default and the largest quota of a new workdir."""
    max_per_user: int = Field(default=100, ge=1, le=10_000)
    min_free_bytes: Size = size(512, MiB)
    """With less free under `root`, the bridge takes no upload."""
    first_uid: int = Field(default=0x7010_0000, ge=1000, lt=2**31 - 2**20)
    """A daemon run as root gives each new workdir one of the user ids from here on."""
    uid_count: int = Field(default=2**20, ge=1, le=2**20)

    @property
    def folder(self) -> Path:
        if self.root is None:
            raise NotConfigured("workdirs are off, since workdirs.root is not set")
        return self.root
