"""Which of the operator's skills a user has at /skills."""

from pydantic import Field

from gateway_client.contract.fields import RequestModel, ResponseModel

SKILL_NAME = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$"


class ListSkillsRequest(RequestModel):
    pass


class ListSkillsResponse(ResponseModel):
    granted: list[str]
    available: list[str]
    """All that the operator offers."""


class SkillRequest(RequestModel):
    name: str = Field(pattern=SKILL_NAME)
    """That of a folder in `skills.root`."""


class SkillChange(ResponseModel):
    granted: list[str]
    """The user's skills after the change."""
    pending_environment_ids: list[str]
    """Environments that the change has not reached yet. The service keeps trying."""
