"""What a caller holds to name an environment."""

from dataclasses import dataclass, field
from pathlib import Path

from gateway_client.contract.environments import (
    CreateEnvironmentResponse,
    DestroyEnvironmentResponse,
)


@dataclass
class EnvironmentRef:
    """Enough to use an environment from any process."""

    environment_id: str
    user_id: str
    thread_id: str


@dataclass
class Environment(EnvironmentRef):
    created: CreateEnvironmentResponse


@dataclass
class Job(Environment):
    files: list[Path] = field(default_factory=list)
    """The artifacts on the local disk, once the `with` block has ended."""
    ended: DestroyEnvironmentResponse | None = None

    @property
    def result(self) -> DestroyEnvironmentResponse:
        if self.ended is None:
            raise RuntimeError("a job has its result only after its `with` block")
        return self.ended
