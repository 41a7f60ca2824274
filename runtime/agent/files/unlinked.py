"""The bridge's view of a workdir or of the skills, from outside any sandbox.

On the host, a link's target would be a host path. So no link is followed, and below `top` the
kernel is given only one name at a time, relative to an open folder.
"""

from __future__ import annotations

import os

from runtime.agent import confine


class Unlinked(confine.View):
    if_too_large = "ask for a smaller length, or use the stream"

    def __init__(
        self, top: str, folder: str, owner: int | None = None, shown: list[str] | None = None
    ) -> None:
        """`folder`, in `top`, stands for a path's root. `shown` limits the names in that root."""
        self.top = top
        self.folder = folder
        self.owner = owner
        self.shown = shown

    def resolve(self, path: str) -> str:
        return confine.respell("/".join(["", self.folder, *path.split("/")[2:]]), self)

    def shows(self, path: str) -> bool:
        if self.shown is None or not (names := path.split("/")[2:]):
            return True
        # A clone's config may hold the operator's token.
        return names[0] in self.shown and ".git" not in names

    def exists(self, real: str) -> bool:
        try:
            with confine.parent_of(real, view=self) as (directory, name):
                os.lstat(name, dir_fd=directory)
        except OSError:
            return False
        return True

    def names_in(self, real: str) -> list[str]:
        with confine.parent_of(real, view=self) as place:
            with confine.closing(confine.open_folder(*place)) as folder:
                return os.listdir(folder)

    def input_behind(self, directory: int, name: str) -> None:
        return None

    def hand_over(self, new_folder: int) -> None:
        os.chmod(".", 0o755, dir_fd=new_folder)
        if self.owner is not None:
            os.chown(".", self.owner, self.owner, dir_fd=new_folder)
