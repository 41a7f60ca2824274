"""The part of the local backend that differs between Podman and bubblewrap."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from runtime.backends.base import SandboxSpec
from runtime.backends.local.folder import SandboxFolder


class Image(NamedTuple):
    id: str
    config: Mapping[str, object]


class Engine(Protocol):
    """A fault is raised as BackendUnavailable, with a message that says how to fix it."""

    python: tuple[str, ...]
    """The command for the agent's interpreter, in a sandbox."""

    async def check(self) -> None:
        """Raise if the runtime could not start a sandbox now."""

    async def prepare_images(self, images: Sequence[str]) -> None:
        """Do what an image's first start would do, however long that takes. It never raises."""

    async def prepare(self, image_id: str, is_root: bool) -> None:
        """Do the slow part of an image's first `launch`. That reports an image that is gone."""

    async def image_id(self, image: str) -> str:
        """The id of the image that this name refers to now."""

    async def find_image(self, image: str) -> Image | None:
        """The image that this name refers to now, if there is one."""

    async def launch(
        self, spec: SandboxSpec, folder: SandboxFolder, image: Image | None, to_collect: bool
    ) -> tuple[str, int]:
        """Start the agent as PID 1 over the folder's mounts, to outlive the daemon.

        `image` is what `find_image` said. Return the runtime's name for the sandbox, and the
        agent's pid on the host. With `to_collect` no user code will run, so it needs neither its
        own image nor a writable root.
        """

    async def delete_folder(self, path: Path) -> None:
        """Delete the folder of a sandbox that has ended, or raise OSError."""

    async def discard(self, sandbox_id: str) -> None:
        """Drop whatever the runtime itself keeps about a sandbox."""

    async def list_sandboxes(self) -> set[str]:
        """The ids of the sandboxes that the runtime itself knows of."""
