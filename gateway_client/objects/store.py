"""What the client needs of an object store."""

from collections.abc import Collection, Generator
from typing import BinaryIO, Protocol

CHUNK_BYTES = 2**20


class Objects(Protocol):
    """A fault of the store is raised as ObjectStorageUnavailable, an absent key as FileNotFound."""

    def put(self, key: str, content: BinaryIO) -> None: ...

    def read(self, key: str) -> Generator[bytes, None, None]:
        """The object in chunks. It is opened when the first is asked for."""

    def delete(self, key: str) -> None: ...

    def sizes(self, keys: Collection[str]) -> dict[str, int]:
        """Of those that exist."""

    def check(self) -> None:
        """Raise unless the bucket or folder is there."""
