"""One sandbox's folder on the host.

Only the daemon can enter it. The sandbox sees its subfolders as mounts, and the daemon opens
nothing below the writable ones. If the sandbox has a volume, those are links into it.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from gateway_client.contract import paths
from runtime.agent import places
from runtime.agent.confine import closing
from runtime.agent.disk import JOURNAL_BYTES
from runtime.agent.files.temporary import TemporaryFile, temporary_path
from runtime.agent.files.unlinked import Unlinked
from runtime.backends.bundle import agent_bundle
from runtime.backends.layout import JOURNAL, READ_ONLY, WRITABLE, account_files
from runtime.backends.local.root_layer import BASE_LAYER, LAYER
from runtime.backends.local.volumes import Volume, allocate

# A daemon without privileges runs sandboxes as itself, under this id in a user namespace.
NAMESPACE_UID = 1000
LAYER_FOLDER = "layer"
_EXEC_FOLDER = "exec"
_IMAGE_SETTINGS = f"{_EXEC_FOLDER}/{PurePosixPath(places.IMAGE).name}"
_IMAGE_KEYS = ("Env", "WorkingDir", "User")


@dataclass(frozen=True)
class Mount:
    source: Path
    target: str
    read_only: bool


@dataclass(frozen=True)
class SandboxFolder:
    path: Path
    host_uid: int | None
    """The sandbox's own user on the host. None where the daemon is not root."""
    workdir: Path | None = None
    """It lies elsewhere, so deleting this folder never touches it."""
    is_root: bool = False
    """`host_uid` is then the first of a range, and the id of the sandbox's root."""

    @property
    def inner_uid(self) -> int:
        return 0 if self.is_root else self.host_uid or NAMESPACE_UID

    @property
    def writable(self) -> dict[str, str]:
        """The names of the writable folders, by where they are mounted."""
        if not self.is_root:
            return WRITABLE
        own = {target: name for target, name in WRITABLE.items() if target != places.HOME}
        return own | {LAYER: LAYER_FOLDER}

    @property
    def has_image_settings(self) -> bool:
        """A power cut may have left the file empty."""
        return (file := self.path / _IMAGE_SETTINGS).exists() and file.stat().st_size > 0

    @property
    def has_layer(self) -> bool:
        """Whether it was made for a root image."""
        return os.path.lexists(self.path / LAYER_FOLDER)

    @property
    def interpreter_link(self) -> Path:
        return self.path / "python"

    @property
    def agent_log(self) -> Path:
        return self.path / "agent.log"

    @property
    def init_record(self) -> Path:
        return self.path / "init"

    @property
    def secret_record(self) -> Path:
        """It exists only under gVisor, where the daemon knows the agent by a secret."""
        return self.path / "secret"

    @property
    def freeze_record(self) -> Path:
        """It was last touched just before the sandbox was frozen."""
        return self.path / "frozen"

    @property
    def base_id(self) -> str | None:
        """The base whose files it shares. The volume service puts a prefix before a name."""
        base = (volume := self.volume) and volume.base
        return base.folder.name.rpartition(".")[2] if base else None

    @property
    def volume_link(self) -> Path:
        return self.path / "files"

    @property
    def volume(self) -> Volume | None:
        """None if the writable folders are plain ones."""
        try:
            return Volume.holding(self.path / self.volume_link.readlink())
        except (FileNotFoundError, NotADirectoryError):
            return None

    @property
    def is_unmounted(self) -> bool:
        """It has a volume, which must be mounted before anything is said about its files."""
        return (volume := self.volume) is not None and not volume.is_mounted

    @property
    def has_workspace(self) -> bool:
        return all(self._writable(root).source.is_dir() for root in paths.OUTPUT_ROOTS)

    @property
    def was_used(self) -> bool:
        """User code may have deleted the agent's journal, and then any output counts."""
        try:
            return (self.path / WRITABLE[places.STATE] / JOURNAL).lstat().st_size > 0
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return any(_has_entries(self.path / WRITABLE[root]) for root in paths.OUTPUT_ROOTS)

    def mounts(self) -> list[Mount]:
        base = self.is_root and (volume := self.volume) and volume.base
        return [
            *map(self._writable, self.writable),
            *([Mount(base.files / LAYER_FOLDER, BASE_LAYER, True)] if base else []),
            *(Mount(self.path / name, target, True) for target, name in READ_ONLY.items()),
            *(Mount(self.path / name, f"/etc/{name}", True) for name in self._etc_files()),
            *([Mount(volume.ballast, places.BALLAST, True)] if (volume := self.volume) else []),
        ]

    def image_mounts(self) -> list[Mount]:
        """For a sandbox on an image. As a mount point, /.exec cannot be renamed even by root."""
        own = [Mount(self.path / _EXEC_FOLDER, "/.exec", True)] if self.has_image_settings else []
        return [*own, Mount(self.interpreter_link.resolve(), places.PYTHON, True)]

    def save_image_settings(self, config: Mapping[str, object], workspace: Path | None) -> None:
        """Give the agent the image's config, and the tar of its /workspace."""
        _make_public_folder(own := self.path / _EXEC_FOLDER)
        for target in (places.CONTROL, places.INPUTS, places.STATE, places.PYTHON):
            _make_public_folder(own / PurePosixPath(target).name)
        if self.volume:
            (own / PurePosixPath(places.BALLAST).name).touch()
        if workspace and not self.host_path(places.IMAGE_FILES).exists():
            self.host_path(places.IMAGE_FILES).hardlink_to(workspace)
        text = json.dumps({key: config.get(key) for key in _IMAGE_KEYS})
        self._write_public(f"/{_IMAGE_SETTINGS}", text.encode())

    def note_layer_made(self) -> None:
        """To the agent, whatever changes in a root image from now on is user code's."""
        os.utime(self.path / _IMAGE_SETTINGS)

    def share_read_only(self, base: "SandboxFolder") -> None:
        """Link the base's inputs and agent. A write replaces such a file, so the base's stays."""
        for name in (READ_ONLY[root] for root in (*paths.READ_ONLY_ROOTS, places.INPUTS)):
            shutil.copytree(
                base.path / name, self.path / name, copy_function=os.link, dirs_exist_ok=True
            )
        self.host_path(places.BUNDLE).unlink()
        self.host_path(places.BUNDLE).hardlink_to(base.host_path(places.BUNDLE))
        if base.has_image_settings:
            # These are copied with their times, since the base's changes count as this one's.
            shutil.copytree(base.path / _EXEC_FOLDER, self.path / _EXEC_FOLDER)

    def link_interpreter(self, interpreter: Path) -> None:
        """The link also keeps that interpreter from being deleted."""
        if self.interpreter_link.resolve() != interpreter:
            self.interpreter_link.unlink(missing_ok=True)
            self.interpreter_link.symlink_to(interpreter)

    def create(self) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.mkdir(mode=0o700)
        for name in READ_ONLY.values():
            _make_public_folder(self.path / name)
        for name, text in self._etc_files().items():
            self._write_public(f"/{name}", text.encode())
        self.install_agent()

    def create_writable(self, volume_files: Path | None) -> None:
        """Make the writable folders, on a volume if there is one."""
        parent = volume_files or self.path
        made = [parent / name for name in self.writable.values()]
        if volume_files and (volume := Volume.holding(volume_files)).base:
            # The others are the base's.
            made = [layer := volume.unshared / LAYER_FOLDER, layer / PurePosixPath(BASE_LAYER).name]
        for folder in made:
            _make_public_folder(folder)
        if volume_files:
            made.append(parent / WRITABLE[places.STATE] / JOURNAL)
            with closing(os.open(made[-1], os.O_WRONLY | os.O_CREAT, 0o600)) as journal:
                allocate(journal, 0, JOURNAL_BYTES)
            Volume.holding(volume_files).ballast.touch(0o600)
            for name in self.writable.values():
                (self.path / name).symlink_to(f"{self.volume_link.name}/{name}")
            # It comes last. After a crash, a base's files without the journal would look used.
            is_inside = volume_files.is_relative_to(self.path)
            self.volume_link.symlink_to(parent.relative_to(self.path) if is_inside else parent)
        if self.host_uid:
            for path in made:
                os.chown(path, self.host_uid, self.host_uid)

    def install_agent(self) -> None:
        self._write_public(self.real_path(places.BUNDLE), agent_bundle())

    def host_path(self, inner: str) -> Path:
        """Where a path in a read-only mount is on the host."""
        root = next(root for root in READ_ONLY if paths.is_within(inner, [root]))
        return self.path / READ_ONLY[root] / PurePosixPath(inner).relative_to(root)

    def real_path(self, inner: str) -> str:
        """Like `host_path`, but relative to this folder, as a TemporaryFile takes it."""
        return f"/{self.host_path(inner).relative_to(self.path)}"

    def temporary_file(self, inner: str) -> TemporaryFile:
        """A new file in the read-only mount that holds `inner`."""
        return TemporaryFile(self.real_path(temporary_path(inner)), Unlinked(str(self.path), ""))

    def move_read_only(self, inner: str, target: str | None) -> None:
        """Rename a file or folder within its folder, or delete it if there is no `target`."""
        if target:
            self.host_path(inner).replace(self.host_path(target))
        elif self.host_path(inner).is_dir():
            shutil.rmtree(self.host_path(inner))
        else:
            self.host_path(inner).unlink(missing_ok=True)

    def log_tail(self) -> str:
        """The end of what the runtime and the agent printed."""
        try:
            with self.agent_log.open("rb") as log:
                log.seek(max(log.seek(0, os.SEEK_END) - 1000, 0))
                return log.read(1000).decode(errors="replace").strip()
        except OSError:
            return ""

    def _writable(self, target: str) -> Mount:
        if self.workdir and target == paths.WORKSPACE:
            return Mount(self.workdir, target, False)
        is_closed = bool(self.workdir) and target == paths.GLOBAL
        parent = volume.files if (volume := self.volume) else self.path
        if target == LAYER and volume and volume.base:
            parent = volume.unshared
        return Mount(parent / self.writable[target], target, is_closed)

    def _write_public(self, real: str, content: bytes) -> None:
        with contextlib.closing(TemporaryFile(real, Unlinked(str(self.path), ""))) as file:
            file.write(content)
            file.commit(real, 0o644)

    def _etc_files(self) -> dict[str, str]:
        hosts = "127.0.0.1 localhost sandbox\n::1 localhost\n"
        return ({} if self.is_root else account_files(self.inner_uid)) | {"hosts": hosts}


def _make_public_folder(path: Path) -> None:
    path.mkdir(exist_ok=True)
    # The daemon's umask would shut out the sandbox's user.
    path.chmod(0o755)


def _has_entries(folder: Path) -> bool:
    try:
        with os.scandir(folder) as entries:
            return any(entries)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except PermissionError:
        return True
