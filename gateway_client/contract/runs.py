"""Runs: an agent and its sub-agents, at work in one runtime scope's environment."""

from pydantic import Field

from gateway_client.contract.environments import DestroyEnvironmentResponse, DestroyOptions
from gateway_client.contract.fields import EnvironmentRequest, Identifier, ResponseModel


class BeginRunRequest(EnvironmentRequest):
    run_id: Identifier
    """New in this environment. Calls for the run then carry it as `auth_context.run_id`."""
    parent_run_id: Identifier | None = None
    """Unset, it is a root run, of which a scope has one at a time."""


class BeginRunResponse(ResponseModel):
    run_id: str
    parent_run_id: str | None


class EndRunRequest(DestroyOptions, EnvironmentRequest):
    run_id: Identifier
    keep_environment: bool = False
    """For a root run: leave the environment and the root's own jobs running. Otherwise it is
    destroyed, with the options above."""


class EndRunResponse(ResponseModel):
    run_id: str
    cancelled_run_ids: list[str] = Field(default_factory=list)
    """The descendants that this call found unfinished."""
    ended: DestroyEnvironmentResponse | None = None
    """If the environment has ended."""
