"""Volumes: for each sandbox an ext4 file system in a sparse file, with bounded bytes and inodes.

This runs as root, in the daemon or in the volume service. Only root can write a volume's folder,
its image and its mount point. The daemon's user gets `files` and `reserve`, and root never opens
anything in them.

A volume may have another as its base. Its `files` is then an overlay of the base's, and the volume
itself holds only the changes.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import shutil
import struct
import subprocess
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from runtime.agent.confine import closing

_BLOCK_BYTES = 4096
INODE_BYTES = 256
MAX_JOURNAL_BYTES = 16 * 2**20
_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
# The image starts as one hole, which reads as zeros, so nothing needs to be initialised.
_FORMAT_OPTIONS = (
    *("-q", "-t", "ext4", "-m", "0", "-b", str(_BLOCK_BYTES), "-I", str(INODE_BYTES)),
    *("-O", "^resize_inode,sparse_super2"),
    *("-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard,num_backup_sb=0"),
)
_MOUNT_OPTIONS = "loop,nosuid,nodev,discard,noinit_itable,errors=remount-ro"
# With these, hard links, renamed folders and inode numbers behave as on a plain file system.
_OVERLAY_OPTIONS = "nosuid,nodev,index=on,redirect_dir=on,xino=on"
# The superblock's copy of the journal's first extent: its length in blocks, and its start.
_JOURNAL_EXTENT, _JOURNAL_EXTENT_OFFSET = struct.Struct("<HHI"), 1024 + 0x10C + 16
_LOOP_SET_DIRECT_IO = 0x4C08
_KEEP_SIZE = 1
_MAX_EMPTY_IMAGES, _MAX_EMPTY_IMAGE_BYTES = 8, 2**20

# By an image's size, inodes and journal: the offset and content of each part that is no hole.
_empty_images: dict[tuple[int, ...], list[tuple[int, bytes]]] = {}

_fallocate = ctypes.CDLL(None).fallocate64
_fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


@dataclass(frozen=True)
class Volume:
    folder: Path

    @classmethod
    def holding(cls, files: Path) -> "Volume":
        """The volume whose `files` is at this path."""
        return cls(files.parents[1])

    @property
    def image(self) -> Path:
        return self.folder / "volume.ext4"

    @property
    def mount_point(self) -> Path:
        return self.folder / "volume"

    @property
    def files(self) -> Path:
        """It exists only while the volume is mounted."""
        return self.mount_point / "files"

    @property
    def unshared(self) -> Path:
        """With a base: an empty folder outside the overlay, for what cannot lie on one."""
        return self.mount_point / "unshared"

    @property
    def base_link(self) -> Path:
        return self.folder / "volume.base"

    @property
    def base(self) -> "Volume | None":
        """The volume whose files this one shares."""
        try:
            return Volume(self.folder.with_name(self.base_link.readlink().name))
        except FileNotFoundError:
            return None

    @property
    def is_mounted(self) -> bool:
        return self.mount_point.is_mount() and (not self.base or self.files.is_mount())

    @property
    def reserve(self) -> Path:
        """A file that holds room on the host for writes that have not reached the image yet."""
        return self.folder / "volume.reserve"

    @property
    def ballast(self) -> Path:
        """A file that takes room in the volume. Never written, it takes none on the host."""
        return self.files / "ballast"


class Volumes(Protocol):
    """The methods block, and raise OSError."""

    def create(self, name: str, quota_bytes: int, base: str | None = None) -> Path:
        """Make and mount a volume with a little more room than the quota. Return its `files`."""

    def mount(self, name: str) -> None:
        """Mount it again, unless it is mounted."""

    def delete(self, name: str) -> None:
        """One that is half made or already gone is a success."""

    def names(self) -> list[str]:
        """The volumes that exist, mounted or not."""


class LoopVolumes:
    """Keeps each volume in the folder of its name under `root`."""

    def __init__(self, root: Path, uid: int = 0, gid: int = 0) -> None:
        self._root, self._owner = root, (uid, gid)

    def create(self, name: str, quota_bytes: int, base: str | None = None) -> Path:
        volume = Volume(self._root / name)
        # Whoever can open the folder can hold its lock.
        volume.folder.mkdir(mode=0o711, exist_ok=True)
        with _locked(volume) as lock:
            volume.mount_point.mkdir()
            try:
                if base:
                    # Mounting a base takes its lock, so one that is its own ancestor would hang.
                    if not Volume(self._root / base).is_mounted:
                        raise OSError(f"the volume {base} is not mounted")
                    volume.base_link.symlink_to(f"../{base}")
                _format(volume, quota_bytes, lock)
                _mount(volume, lock)
                volume.reserve.touch(mode=0o600)
                owned = [volume.files, *([volume.unshared, _upper(volume)] if base else [])]
                for path in owned:
                    path.mkdir(mode=0o700)
                for path in (*owned, volume.reserve):
                    os.chown(path, *self._owner)
                self._mount_overlay(volume, lock)
            except OSError:
                _delete(volume, lock)
                raise
        return volume.files

    def mount(self, name: str) -> None:
        with _locked(volume := Volume(self._root / name)) as lock:
            if not volume.mount_point.is_mount():
                _mount(volume, lock)
            self._mount_overlay(volume, lock)

    def delete(self, name: str) -> None:
        if (volume := Volume(self._root / name)).folder.exists():
            with _locked(volume) as lock:
                _delete(volume, lock)

    def names(self) -> list[str]:
        return [path.name for path in self._root.glob("*")]

    def _mount_overlay(self, volume: Volume, lock: int) -> None:
        if not (base := volume.base) or volume.files.is_mount():
            return
        self.mount(base.folder.name)
        (work := volume.mount_point / "work").mkdir(mode=0o700, exist_ok=True)
        # The options have no way to quote a path, so the folders go by descriptor.
        with contextlib.ExitStack() as stack:
            folders = {"lowerdir": base.files, "upperdir": _upper(volume), "workdir": work}
            fds = [stack.enter_context(closing(os.open(e, os.O_PATH))) for e in folders.values()]
            layers = (f"{key}=/proc/self/fd/{fd}" for key, fd in zip(folders, fds, strict=True))
            options = ",".join((*layers, _OVERLAY_OPTIONS))
            _run(
                lock, "mount", "-t", "overlay", "-o", options, "overlay", str(volume.files), fds=fds
            )


def _upper(volume: Volume) -> Path:
    return volume.mount_point / "upper"


def allocate(fd: int, offset: int, length: int) -> None:
    """Give this part of a file its blocks, if the file system can. The file's size stays."""
    _fallocate(fd, _KEEP_SIZE, offset, length)


@contextlib.contextmanager
def _locked(volume: Volume) -> Iterator[int]:
    """Programs inherit the lock, so one that outlives a killed daemon cannot race the next."""
    with closing(os.open(volume.folder, os.O_RDONLY | os.O_DIRECTORY)) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield lock


def _format(volume: Volume, quota_bytes: int, lock: int) -> None:
    # The journal is most of what a volume takes until it is written to, and a base may serve many.
    journal_bytes = MAX_JOURNAL_BYTES if quota_bytes >= 2**30 and not volume.base else 4 * 2**20
    # The inode tables and the kernel's own reserve take up to 8.5%.
    size = (quota_bytes * 11 // 10 + journal_bytes + 5 * 2**20) >> 20 << 20
    inodes = min(quota_bytes // _BLOCK_BYTES + 256, 2**31)
    with closing(os.open(volume.image, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)) as image:
        os.ftruncate(image, size)
        if empty := _empty_images.get(shape := (size, inodes, journal_bytes)):
            for offset, data in empty:
                _write_all(image, data, offset)
        else:
            sizes = ("-N", str(inodes), "-J", f"size={journal_bytes >> 20}")
            _run(lock, "mke2fs", *_FORMAT_OPTIONS, *sizes, str(volume.image))
            _remember_empty(shape, image)
        # With its journal allocated, files can be deleted even when the host's disk is full.
        extent = os.pread(image, _JOURNAL_EXTENT.size, _JOURNAL_EXTENT_OFFSET)
        length, high, low = _JOURNAL_EXTENT.unpack(extent)
        allocate(image, (high << 32 | low) * _BLOCK_BYTES, length * _BLOCK_BYTES)


def _remember_empty(shape: tuple[int, ...], image: int) -> None:
    """Keep the few blocks that mke2fs wrote, since writing them again is faster than running it."""
    extents, end = [], 0
    try:
        while True:
            start = os.lseek(image, end, os.SEEK_DATA)
            end = os.lseek(image, start, os.SEEK_HOLE)
            extents.append(range(start, end))
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
    if len(_empty_images) < _MAX_EMPTY_IMAGES and sum(map(len, extents)) <= _MAX_EMPTY_IMAGE_BYTES:
        _empty_images[shape] = [(e.start, os.pread(image, len(e), e.start)) for e in extents]


def _write_all(fd: int, data: bytes, offset: int) -> None:
    if os.pwrite(fd, data, offset) < len(data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _mount(volume: Volume, lock: int) -> None:
    """The kernel frees the loop device with the last mount."""
    paths = str(volume.image), str(volume.mount_point)
    _run(lock, "mount", "-t", "ext4", "-o", _MOUNT_OPTIONS, *paths)
    device = volume.mount_point.stat().st_dev
    with contextlib.suppress(OSError):
        name = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").readlink().name
        # The change holds up the device for a while, so it comes once the first folders are made.
        threading.Timer(0.03, _use_direct_io, [os.open(f"/dev/{name}", os.O_RDONLY)]).start()


def _use_direct_io(loop: int) -> None:
    """Otherwise every page is cached twice. Not every file system allows it."""
    with closing(loop), contextlib.suppress(OSError):
        fcntl.ioctl(loop, _LOOP_SET_DIRECT_IO, 1)


def _delete(volume: Volume, lock: int) -> None:
    volume.reserve.unlink(missing_ok=True)
    if volume.mount_point.is_mount():
        _run(lock, "umount", "--lazy", str(volume.mount_point))
    volume.image.unlink(missing_ok=True)
    volume.base_link.unlink(missing_ok=True)
    # This also detaches the copies of the mount in other mount namespaces.
    with contextlib.suppress(FileNotFoundError):
        volume.mount_point.rmdir()
    # Under a root daemon, the folder is the sandbox's own and holds more.
    with contextlib.suppress(OSError):
        volume.folder.rmdir()


def _run(lock: int, name: str, *arguments: str, fds: Sequence[int] = ()) -> None:
    if not (program := shutil.which(name, path=_PATH)):
        raise OSError(f"{name} was not found; install the packages e2fsprogs and mount")
    ended = subprocess.run(
        [program, *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        pass_fds=[lock, *fds],
        env={"PATH": _PATH},
        start_new_session=True,
    )
    if ended.returncode:
        raise OSError(" ".join(ended.stderr.split())[:300] or f"{name} failed")
