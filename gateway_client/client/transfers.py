"""Moves a job's files between the local disk and the object store, several at a time."""

import contextlib
import hashlib
import io
import os
import secrets
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from gateway_client.contract import paths
from gateway_client.contract.environments import MAX_INPUT_OBJECTS, Artifact, InputObject
from gateway_client.contract.errors import (
    ChecksumMismatch,
    FileNotFound,
    InvalidPath,
    InvalidRequest,
    ObjectStorageUnavailable,
    WrongFileType,
)
from gateway_client.objects.drafts import replacing
from gateway_client.objects.store import Objects

T = TypeVar("T")
U = TypeVar("U")

LocalPath = str | os.PathLike[str]
Inputs = Iterable[LocalPath] | Mapping[str, LocalPath]
"""Files and folders, which keep their names; or a mapping from their places in the sandbox."""
Progress = Callable[[str, int, int], None]
"""Called from threads with `upload` or `download`, the bytes moved so far, and their total."""

_THREADS = 8


class Transfers:
    def __init__(self, objects: Objects, progress: Progress | None) -> None:
        self._objects = objects
        self._progress = progress
        self._staged_keys: list[str] = []
        self._lock = threading.Lock()
        self._moved = 0
        self.abandoned = threading.Event()

    def stage(self, files: Mapping[str, Path]) -> list[InputObject]:
        batch = secrets.token_hex(12)
        total = sum(file.stat().st_size for file in files.values())

        def upload(numbered: tuple[int, str]) -> InputObject:
            key, mount_path = f"tmp/{batch}-{numbered[0]}", numbered[1]
            source = files[mount_path]
            with _CountedFile(source, lambda size: self._count("upload", size, total)) as file:
                self._staged_keys.append(key)
                self._objects.put(key, file)
                return InputObject(
                    object_key=key,
                    sha256=file.digest.hexdigest(),
                    size_bytes=file.seen,
                    mount_path=mount_path,
                    executable=os.access(source, os.X_OK),
                )

        return self._in_threads(upload, enumerate(files))

    def unstage(self) -> None:
        with contextlib.suppress(ObjectStorageUnavailable), ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(self._objects.delete, self._staged_keys))

    def fetch(self, artifacts: Sequence[Artifact], folder: Path) -> list[Path]:
        total = sum(artifact.size_bytes for artifact in artifacts)
        targets = local_paths([artifact.logical_path for artifact in artifacts], folder)

        def download(pair: tuple[Artifact, Path]) -> Path:
            artifact, target = pair
            digest = hashlib.sha256()
            with replacing(target) as file:
                for chunk in self._objects.read(artifact.object_key):
                    file.write(chunk)
                    digest.update(chunk)
                    self._count("download", len(chunk), total)
                if digest.hexdigest() != artifact.sha256:
                    raise ChecksumMismatch(f"the object {artifact.object_key} has changed")
                if target.is_file():
                    file.flush()
                    shutil.copymode(target, file.name)
            return target

        return self._in_threads(download, zip(artifacts, targets, strict=True))

    def _in_threads(self, work: Callable[[T], U], items: Iterable[T]) -> list[U]:
        self._moved = 0
        with ThreadPoolExecutor(_THREADS) as pool:
            try:
                return list(pool.map(work, items))
            except BaseException:
                self.abandoned.set()
                raise

    def _count(self, direction: str, size: int, total: int) -> None:
        if self.abandoned.is_set():
            raise CancelledError
        with self._lock:
            self._moved += size
            if self._progress:
                self._progress(direction, self._moved, total)


class _CountedFile(io.FileIO):
    """Hashes and counts each byte once, even if a retry reads the file again."""

    def __init__(self, path: Path, on_read: Callable[[int], None]) -> None:
        super().__init__(path)
        self._on_read = on_read
        self.digest = hashlib.sha256()
        self.seen = 0

    def read(self, size: int | None = -1, /) -> bytes:
        position = self.tell()
        chunk = super().read(size)
        new = chunk[self.seen - position :]
        self.digest.update(new)
        self.seen += len(new)
        self._on_read(len(new))
        return chunk


def plan_inputs(inputs: Inputs) -> dict[str, Path]:
    """Each file by its place in the sandbox. Nothing is moved until all of them are sound."""
    if isinstance(inputs, str | os.PathLike):
        inputs = [inputs]
    if isinstance(inputs, Mapping):
        places = [(_absolute(place), Path(source)) for place, source in inputs.items()]
    else:
        places = [(_absolute(_own_name(Path(source))), Path(source)) for source in inputs]
    files: dict[str, Path] = {}
    for place, source in places:
        for file in _files_in(source):
            wanted = "/".join([place, *file.relative_to(source).parts])
            try:
                mount_path = paths.check_mount_path(wanted)
            except InvalidPath as error:
                raise InvalidPath(f"the input {wanted!r} {error}") from None
            if files.setdefault(mount_path, file) != file:
                raise InvalidRequest(f"{files[mount_path]} and {file} would both be {mount_path}")
            if len(files) > MAX_INPUT_OBJECTS:
                raise InvalidRequest(f"inputs: more than {MAX_INPUT_OBJECTS} files; pack them")
    return files


def local_paths(logical_paths: Sequence[str], folder: Path) -> list[Path]:
    """/workspace/a is FOLDER/a, and /__global__/a is FOLDER/__global__/a."""
    # A workspace may have a folder of that name itself, which then keeps its whole path.
    clash = f"{paths.WORKSPACE}{paths.GLOBAL}"
    targets = []
    for path in logical_paths:
        paths.check_path(path, paths.OUTPUT_ROOTS)
        inner = path if paths.is_within(path, [clash]) else path.removeprefix(paths.WORKSPACE)
        targets.append(folder.joinpath(*map(fit_name, inner.split("/"))))
    return targets


def fit_name(name: str) -> str:
    """Escaping can make a name longer than a file system takes."""
    encoded = name.encode()
    if len(encoded) <= paths.MAX_NAME_BYTES:
        return name
    return f"{encoded[:200].decode(errors='ignore')}~{hashlib.sha256(encoded).hexdigest()[:16]}"


def _absolute(place: str) -> str:
    return (place if place.startswith("/") else f"{paths.WORKSPACE}/{place}").removesuffix("/")


def _own_name(source: Path) -> str:
    """`.` has no name, so its content lands in /workspace itself."""
    return source.resolve().name if source.name == ".." else source.name


def _files_in(source: Path) -> Iterator[Path]:
    if source.is_file():
        yield source
    elif source.is_dir():
        for child in sorted(source.iterdir()):
            if child.name == ".env" or os.path.exists(child / "pyvenv.cfg"):
                continue  # Secrets and virtual environments go in only when they are named.
            if child.is_symlink() and not child.is_file():
                raise WrongFileType(f"the input {child} is a link, and not to a regular file")
            yield from _files_in(child)
    elif source.exists():
        raise WrongFileType(f"the input {source} is neither a regular file nor a folder")
    else:
        raise FileNotFound(f"the input {source} does not exist")
