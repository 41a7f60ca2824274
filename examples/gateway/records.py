"""What the page shows of a turn. Its size is bounded, however much a command prints."""

import secrets
from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, Field

from gateway_client.billing import Charge
from gateway_client.contract.sessions import RichResult
from gateway_client.gateway import TurnResult

_HEAD, _TAIL = 4_000, 16_000
_MAX_FILES = 50


def reword(problem: str) -> str:
    """The service's advice names options of its API, for which the page has buttons."""
    start, advice, _ = problem.removeprefix("ArtifactLimitExceeded: ").partition(": destroy again")
    return f"{start} until you choose what to store." if advice else start


class ResultFile(BaseModel):
    file_id: str
    logical_path: str
    mime_type: str | None


class TurnRecord(BaseModel):
    turn_id: str = Field(default_factory=lambda: secrets.token_hex(8))
    thread_id: str
    title: str
    started_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    state: Literal["starting", "running", "saving", "ended"] = "starting"
    can_stop: bool = False

    stdout: str = ""
    stderr: str = ""
    cut: dict[str, int] = {}
    """How many characters are missing from the middle of each stream."""
    displays: list[RichResult] = []
    preview_url: str | None = None

    exit_code: int | None = None
    outcome: str | None = None
    """How the work ended, and why, as a sentence."""
    notices: list[str] = []
    problems: list[str] = []
    snapshot_id: str | None = None
    """The thread's files from before this turn."""
    files: list[ResultFile] = []
    file_count: int = 0
    charge: Charge | None = None
    is_paused: bool = False

    def write(self, stream: Literal["stdout", "stderr"], text: str) -> None:
        """Add output. Only its beginning and its end are kept, around a mark."""
        kept, cut = getattr(self, stream), self.cut.get(stream, 0)
        whole = kept[:_HEAD] + kept[-_TAIL:] + text if cut else kept + text
        if (cut := cut + len(whole) - _HEAD - _TAIL) > 0:
            self.cut[stream] = cut
            whole = f"{whole[:_HEAD]}\n[... {cut:,} characters cut ...]\n{whole[-_TAIL:]}"
        setattr(self, stream, whole)

    def add_result(self, result: TurnResult) -> None:
        self.charge, self.is_paused = result.charge, result.is_paused
        self.problems += map(reword, result.problems)
        self.file_count = len(result.files)
        self.files = [
            ResultFile.model_validate(each, from_attributes=True)
            for each in result.files[:_MAX_FILES]
        ]
