"""What a backend does. Every tool is written once, above this line, against the agent."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

import trio

from runtime.faults import FaultLog


class Limit(StrEnum):
    MEMORY = "memory"
    CPU = "cpu"
    PROCESSES = "processes"
    FILE_SIZE = "file_size"


@dataclass(frozen=True)
class Resources:
    cpus: float
    memory_bytes: int
    processes: int
    disk_bytes: int


@dataclass(frozen=True)
class SandboxSpec:
    sandbox_id: str
    image: str
    resources: Resources
    gpus: tuple[str, ...] = ()
    """Devices that no other sandbox has meanwhile."""


class SandboxGone(Exception):
    """The sandbox's processes have ended. Its files may still be there."""


class WorkspaceLost(Exception):
    """The sandbox's files no longer exist."""


class Backend(Protocol):
    """A fault of the runtime itself is raised as BackendUnavailable."""

    backend_type: str
    backend_id: str
    faults: FaultLog

    @property
    def floor_bytes(self) -> int:
        """The free space that sandboxes must leave on their disk."""

    async def check(self) -> dict[str, str | int]:
        """Raise if no sandbox could be started now. Otherwise give facts for an operator."""

    async def fingerprint(self, image: str) -> str:
        """A text that changes when a sandbox started from `image` now would be another."""

    async def start(self, spec: SandboxSpec) -> str:
        """Start an empty sandbox and return the runtime's name for it."""

    async def reopen(self, spec: SandboxSpec) -> str:
        """End a sandbox's processes and start a new agent over its files."""

    async def attach(self, sandbox_id: str) -> trio.abc.Stream:
        """Wait for a stream to the agent and nobody else, or raise SandboxGone."""

    async def write_read_only(
        self, sandbox_id: str, path: str, offset: int, chunk: bytes, executable: bool
    ) -> None:
        """Write part of the file that the sandbox sees at `path`, in a read-only mount."""

    async def kill(self, sandbox_id: str) -> None:
        """End a sandbox's processes without its agent's help. The files stay."""

    async def remove(self, sandbox_id: str) -> None:
        """Delete a sandbox and its files. One that is already gone is a success."""

    async def list_sandboxes(self) -> set[str]:
        """The ids of all that this instance of the service has left here, live or dead."""
