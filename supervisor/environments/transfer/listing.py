"""Gets the list of a sandbox's outputs from its agent, in pages and within a bound."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from gateway_client.contract.environments import Artifact, InputObject
from gateway_client.contract.exclusions import EXCLUDED_NAMES
from runtime.agent.files.scan import source_of
from runtime.backends.connection import ANSWER_SECONDS, AgentConnection
from runtime.protocol.files import ClaimFiles, ScanEntry, ScanOutputs

T = TypeVar("T")

# The list is cut at this many characters for each file that the limits allow.
_CHARACTERS_PER_FILE = 600
# Even as JSON escapes, these fit in a frame.
_CLAIM_CHARACTERS = 300_000
# One answer can take a walk through all of a workspace's dependencies.
WALK_SECONDS = 10 * ANSWER_SECONDS


class Listing:
    def __init__(self, agent: AgentConnection, roots: list[str], is_live: bool, limit: int) -> None:
        """`limit` is the number of files that may be stored."""
        self._agent = agent
        self._scan = partial(ScanOutputs, roots=roots, excluded=EXCLUDED_NAMES, is_live=is_live)
        self._room = max(limit, 30_000) * _CHARACTERS_PER_FILE
        self._page = 0
        self.entries: list[ScanEntry] = []
        self.is_whole = False
        self.roots_with_parts: Sequence[str] = ()

    async def read(self) -> None:
        """Take pages until the last, or until there is no room."""
        self.is_whole = False
        while self._room > 0 and not self.is_whole:
            page = await self._agent.call(self._scan(page=self._page), answer_within=WALK_SECONDS)
            self.entries += page.entries
            self.is_whole, self.roots_with_parts = not page.more, page.roots_with_parts
            # Even an empty page uses up room, so that no agent can make this go on for ever.
            self._room -= max(sum(each.characters for each in page.entries), 100_000)
            self._page += 1

    async def claim(
        self, in_place: Iterable[InputObject | Artifact], moved: Iterable[InputObject | Artifact]
    ) -> None:
        """Add the user's own files that lie under excluded names: where they were, or moved."""
        for sources in _batches([source_of(each.real_path) for each in in_place]):
            await self._agent.call(ClaimFiles(sources=sources))
        # An empty file without a time of change cannot be told from any other empty file.
        known = (each for each in moved if each.size_bytes or each.modified_us is not None)
        for contents in _batches([(e.size_bytes, e.modified_us, e.sha256) for e in known]):
            await self._agent.call(ClaimFiles(contents=contents))
        await self.read()


def _batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    start = size = 0
    for index, item in enumerate(items, 1):
        size += len(str(item))
        if size > _CLAIM_CHARACTERS or index == len(items):
            yield items[start:index]
            start, size = index, 0
