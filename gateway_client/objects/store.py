"""What the client needs of an object store."""

from collections.abc import Callable
from typing import BinaryIO, Protocol

CHUNK_BYTES = 2**20


class Objects(Protocol):
    """A fault of the store is raised as ObjectStorageUnavailable, an absent key as FileNotFound."""

    def put(self, key: str, content: BinaryIO) -> None: ...

    def get(self, key: str, write: Callable[[bytes], object]) -> None: ...

    def delete(self, key: str) -> None: ...
