"""What a backend does. Every tool is written once, above this line, against the agent."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Protocol, runtime_checkable

import trio

from gateway_client.contract.errors import BackendUnavailable, ImageUnusable
from runtime.backends.faults import FaultLog
from runtime.egress.policy import Egress


class Limit(StrEnum):
    MEMORY = "memory"
    CPU = "cpu"
    PROCESSES = "processes"
    FILE_SIZE = "file_size"
    DISK = "disk"


@dataclass(frozen=True)
class Resources:
    cpus: float
    memory_bytes: int
    processes: int
    disk_bytes: int


@dataclass(frozen=True)
class WorkdirMount:
    """A folder that outlives the sandbox, as its /workspace. No backend ever deletes it."""

    folder: Path
    """Where the daemon sees it."""
    claim: str | None
    sub_path: str
    """Where a Pod finds it in that claim."""
    uid: int
    """Every sandbox on it runs as this user, so that no file's mode shuts out another."""
    quota_bytes: int
    used_bytes: int | None
    """As last measured, if no environment has ended on it since."""


@dataclass(frozen=True)
class SandboxSpec:
    sandbox_id: str
    image: str
    resources: Resources
    gpus: tuple[str, ...] = ()
    """Devices that no other sandbox has meanwhile."""
    resource_class: str | None = None
    """None for a probe."""
    has_network: bool = False
    """It gets the runtime's own network, and no proxy."""
    workdir: WorkdirMount | None = None
    """With one, /__global__ is read-only, since nothing written there would be kept."""
    is_root: bool = False
    """It gets a user namespace in which the agent is root, and a writable root file system."""
    oci_runtime: str | None = None
    """Podman's name for a runtime, or a RuntimeClass. None is the backend's default."""
    base_id: str | None = None
    """It shares the files of this base, and the base's user on the host."""
    room_bytes: int = 0
    """What the files that it starts with take, which may be more than its quota."""


Content = Callable[[Callable[[bytes], Awaitable[None]]], Awaitable[None]]
"""Passes a file's bytes, in order, to the function that it is given."""


@dataclass(frozen=True)
class ReadOnlyWriter:
    write: Callable[[str, Content, int], Awaitable[None]]
    """Takes a path in the sandbox, a content that it may call again, and a mode. It is atomic."""
    move: Callable[[str, str | None], Awaitable[None]]
    """Renames a file or a folder to a path on the same mount, or without one deletes it."""


StopSandbox = Callable[[str], Awaitable[None]]
"""Kills a sandbox's processes. It takes the cause, which the sandbox's next caller is told."""


@runtime_checkable
class WatchesDisk(Protocol):
    """A backend whose sandboxes write to a disk that the daemon can see."""

    async def watch_disk(
        self, spec: SandboxSpec, owner: Callable[[], str | None], stop: StopSandbox
    ) -> None:
        """Until cancelled, keep the sandbox within its quotas and its owner's share of the host."""


@runtime_checkable
class Freezes(Protocol):
    """A backend that may be able to freeze a sandbox. Its `kill` also ends a frozen one."""

    def can_freeze(self, sandbox_id: str) -> bool:
        """Whether the sandbox has a cgroup of its own that the daemon may freeze."""

    async def freeze(self, sandbox_id: str) -> None:
        """Return once none of its processes runs, the agent included."""

    def thaw(self, sandbox_id: str) -> None:
        """Let its processes run again."""

    def frozen_since(self, sandbox_id: str) -> datetime | None:
        """None if it is not frozen, or its processes have ended."""


BASE_PREFIX = "base_"


@runtime_checkable
class SharesFiles(Protocol):
    """A backend on which sandboxes can share the files of a *base*, by copy-on-write.

    A base is a sandbox whose id begins with `BASE_PREFIX`. `list_sandboxes` leaves it out.
    """

    @property
    def can_share_files(self) -> bool:
        """Whether it can on this host."""

    async def seal_base(self, base_id: str) -> None:
        """End the base's processes for good. Its id is then fit for `SandboxSpec.base_id`."""

    async def remove_bases(self, is_wanted: Callable[[str], bool]) -> None:
        """Delete those that are not wanted, and whose files no sandbox shares."""


class OutOfReach(BackendUnavailable):
    """The way to the runtime is broken, so nothing is known of the sandbox. It may be well."""


class ImageMissing(ImageUnusable):
    """The runtime no longer has the image."""


class SandboxGone(Exception):
    """The sandbox's processes have ended. Its files may still be there."""


class WorkspaceLost(Exception):
    """The sandbox's files no longer exist."""


class Backend(Protocol):
    """A fault of the runtime itself is raised as BackendUnavailable."""

    backend_type: str
    backend_id: str
    faults: FaultLog
    is_remote: bool
    """The way to a sandbox can break while that is well, so silence says nothing of its fate."""
    has_process_cgroup: bool
    """It is sure to count each sandbox's processes apart, whatever user they run as."""
    python: tuple[str, ...]
    """The command for a Python in a sandbox on the backend's first image, for probes."""

    @property
    def floor_bytes(self) -> int:
        """The free space that sandboxes must leave on their disk."""

    async def check(self) -> dict[str, str | int]:
        """Raise if no sandbox could be started now. Otherwise give facts for an operator."""

    def require_room(self) -> None:
        """Raise CapacityExhausted if the sandboxes' disk is known to be full. It must be quick."""

    async def fingerprint(self, image: str) -> str:
        """A text that changes when a sandbox started from `image` now would be another."""

    async def start(self, spec: SandboxSpec) -> str:
        """Start an empty sandbox and return the runtime's name for it."""

    async def reopen(self, spec: SandboxSpec, to_collect: bool = False) -> str:
        """End a sandbox's processes and start a new agent over its files.

        With `to_collect`, that one need serve only for collection.
        """

    async def attach(self, sandbox_id: str) -> trio.abc.Stream:
        """Wait for a stream to the agent and nobody else, or raise SandboxGone."""

    async def until_evicted(self, sandbox_id: str) -> str:
        """Return the cause once the runtime is about to delete the sandbox and its files."""

    async def serve_egress(
        self, sandbox_id: str, egress: Callable[[], Egress], on_refusal: Callable[[str], None]
    ) -> None:
        """Carry the sandbox's traffic until cancelled, across every `attach`.

        It returns at once if the daemon carries none.
        """

    def writing_read_only(self, sandbox_id: str) -> AbstractAsyncContextManager[ReadOnlyWriter]:
        """For files in the sandbox's read-only mounts."""

    async def kill(self, sandbox_id: str) -> None:
        """End a sandbox's processes without its agent's help. The files stay."""

    async def was_used(self, sandbox_id: str) -> bool:
        """Whether it may hold a user's work, going by the sandbox alone. Inputs are no work."""

    async def remove(self, sandbox_id: str) -> None:
        """Delete a sandbox and its files. One that is already gone is a success."""

    async def list_sandboxes(self) -> set[str]:
        """The ids of all that this instance of the service has left here, live or dead."""
