"""Measuring an environment, and trying the whole service."""

from gateway_client.contract.environments import BackendPolicy
from gateway_client.contract.fields import Identifier, RequestModel, ResponseModel


class ResourceUsage(ResponseModel):
    """As the sandbox's own agent reports it. It is for display, and never billed."""

    cpu_seconds: float
    """Since the sandbox started."""
    cpu_cores: float
    """In use over a fifth of a second."""
    cpu_limit: float
    memory_bytes: int
    """Of user code's processes, with shared pages counted once."""
    memory_limit_bytes: int
    processes: int
    """Threads count too."""
    process_limit: int
    disk_bytes: int
    """With 5,000 files or more, it is from an earlier count, and asking renews it."""
    disk_limit_bytes: int


class SmokeTestRequest(RequestModel):
    resource_class: Identifier = "small"
    backend_policy: BackendPolicy = "auto"
    image_ref: Identifier | None = None
    plan: Identifier | None = None
    """For a resource class that needs one."""


class SmokeTestStep(ResponseModel):
    name: str
    duration_ms: float
    error: str | None


class SmokeTestResponse(ResponseModel):
    ok: bool
    environment_id: str
    steps: list[SmokeTestStep]
