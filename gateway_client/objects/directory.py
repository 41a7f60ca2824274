"""Objects as files in a directory that the service also sees."""

import contextlib
import os
import shutil
from collections.abc import Collection, Generator, Iterator
from pathlib import Path
from typing import BinaryIO

from gateway_client.contract.errors import FileNotFound, ObjectStorageUnavailable
from gateway_client.contract.paths import check_object_key
from gateway_client.objects.drafts import replacing
from gateway_client.objects.store import CHUNK_BYTES


class DirectoryObjects:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self._root = Path(root)

    def put(self, key: str, content: BinaryIO) -> None:
        target = self._root / check_object_key(key)
        with _as_outage(), replacing(target) as file:
            shutil.copyfileobj(content, file, CHUNK_BYTES)
            file.flush()
            os.fsync(file.fileno())

    def read(self, key: str) -> Generator[bytes, None, None]:
        path = self._root / check_object_key(key)
        if not path.is_file():
            raise FileNotFound(f"there is no object {key} in {self._root}")
        with _as_outage(), path.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    def delete(self, key: str) -> None:
        with _as_outage():
            (self._root / check_object_key(key)).unlink(missing_ok=True)

    def sizes(self, keys: Collection[str]) -> dict[str, int]:
        found = {}
        for key in keys:
            with _as_outage(), contextlib.suppress(FileNotFoundError):
                found[key] = (self._root / check_object_key(key)).stat().st_size
        return found

    def check(self) -> None:
        with _as_outage():
            self._root.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def _as_outage() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ObjectStorageUnavailable(f"the object directory failed: {error}") from error
