"""The size and SHA-256 of bytes as they pass."""

import hashlib

import trio

_WORTH_A_THREAD_BYTES = 2**17


class Digest:
    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self.size = 0

    async def add(self, chunk: bytes) -> None:
        self.size += len(chunk)
        if len(chunk) < _WORTH_A_THREAD_BYTES:
            self._hash.update(chunk)
        else:
            await trio.to_thread.run_sync(self._hash.update, chunk)

    @property
    def sha256(self) -> str:
        return self._hash.hexdigest()


async def sha256_of(content: bytes) -> str:
    digest = Digest()
    await digest.add(content)
    return digest.sha256
