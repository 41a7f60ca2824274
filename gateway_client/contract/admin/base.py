"""What the admin models share."""

from typing import Annotated

from pydantic import ConfigDict, Field

from gateway_client.contract.fields import RequestModel, ResponseModel

PageSize = Annotated[int, Field(ge=1, le=1000)]


class AdminRequest(RequestModel):
    """Its fields may come in a query string, where every value is text."""

    model_config = ConfigDict(strict=False)


class AdminResponse(ResponseModel):
    request_id: str = ""
    """As in the log and the audit log."""
