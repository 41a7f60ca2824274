"""Objects as files in a directory that the service also sees."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from gateway_client.contract.errors import FileNotFound, ObjectStorageUnavailable
from gateway_client.contract.paths import check_object_key
from gateway_client.objects.store import CHUNK_BYTES


class DirectoryObjects:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self._root = Path(root)

    def put(self, key: str, content: BinaryIO) -> None:
        target = self._root / check_object_key(key)
        draft = target.with_name(f".draft-{secrets.token_hex(8)}")
        with _as_outage():
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                with draft.open("xb") as file:
                    shutil.copyfileobj(content, file, CHUNK_BYTES)
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)

    def get(self, key: str, write: Callable[[bytes], object]) -> None:
        path = self._root / check_object_key(key)
        if not path.is_file():
            raise FileNotFound(f"there is no object {key} in {self._root}")
        with _as_outage():
            file = path.open("rb")
        with file:
            while chunk := file.read(CHUNK_BYTES):
                write(chunk)

    def delete(self, key: str) -> None:
        with _as_outage():
            (self._root / check_object_key(key)).unlink(missing_ok=True)


@contextlib.contextmanager
def _as_outage() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ObjectStorageUnavailable(f"the object directory failed: {error}") from error
