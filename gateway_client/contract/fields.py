"""The base models, and the field types that several of them share."""

import re
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError

from gateway_client.contract import paths
from gateway_client.contract.errors import InvalidPath, InvalidRequest

_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


class RequestModel(BaseModel):
    """The base of requests. It rejects unknown fields and wrong types. Null means absent."""

    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        if isinstance(value, dict) and None in value.values():
            return {name: item for name, item in value.items() if item is not None}
        return value


class ResponseModel(BaseModel):
    """The base of responses. It ignores unknown fields, which a newer service may add."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class ErrorResponse(ResponseModel):
    """The body of every error response. `code` is the name of the error's class."""

    error: str
    code: str
    request_id: str
    environment_id: str | None = None
    state: str | None = None
    waited_seconds: float | None = None
    """For a create that found no room: how long it had waited."""


def describe(error: ValidationError) -> list[str]:
    """Return one line for each of the first ten errors.

    Values are left out, as possible secrets.
    """
    lines = []
    for fault in error.errors(include_url=False, include_input=False)[:10]:
        field = ".".join(str(part)[:80] for part in fault["loc"])
        message = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "extra_forbidden":
            message = "is not a known name"
        lines.append(f"{field}: {message}" if field else message)
    return lines


def as_request_error(error: ValidationError) -> InvalidRequest:
    """Convert a validation error to InvalidRequest, or to InvalidPath for a path."""
    is_path = error.errors(include_url=False, include_input=False)[0]["type"] == "path"
    return (InvalidPath if is_path else InvalidRequest)("; ".join(describe(error)))


def _path_rule(check: Callable[[str], str]) -> AfterValidator:
    def validate(value: str) -> str:
        try:
            return check(value)
        except InvalidPath as error:
            raise PydanticCustomError("path", "{reason}", {"reason": error.message}) from None

    return AfterValidator(validate)


def _without_nul(value: str) -> str:
    if "\0" in value:
        raise ValueError("must not hold a NUL character")
    return value


def _printable(value: str) -> str:
    if _CONTROL.search(value):
        raise ValueError("must not hold a control character")
    return value


def _in_utc(moment: datetime) -> datetime:
    if not 1970 <= moment.year < 9999:
        raise ValueError("must be between the years 1970 and 9998")
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


Moment = Annotated[datetime, AfterValidator(_in_utc)]
Identifier = Annotated[str, Field(min_length=1, max_length=256), AfterValidator(_printable)]
Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-fA-F]{64}$", to_lower=True)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Mode = Annotated[int, Field(ge=0, le=0o7777)]
Microseconds = Annotated[int, Field(ge=0, le=paths.LATEST_SECONDS * 10**6)]
ProcessText = Annotated[str, AfterValidator(_without_nul)]
# After a validator, pydantic would word the error for a list.
NonEmptyText = Annotated[str, Field(min_length=1), AfterValidator(_without_nul)]
Variables = dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], ProcessText]

ToolPath = Annotated[str, _path_rule(paths.check_any_path)]
InputPath = Annotated[str, _path_rule(paths.check_path)]
OutputPath = Annotated[str, _path_rule(partial(paths.check_path, roots=paths.OUTPUT_ROOTS))]
BridgePath = Annotated[str, _path_rule(partial(paths.check_path, roots=paths.BRIDGE_ROOTS))]
WorkdirPath = Annotated[str, _path_rule(paths.check_workdir_path)]
MountPath = Annotated[str, _path_rule(paths.check_mount_path)]
OriginalPath = Annotated[str, _path_rule(paths.check_original_path)]
ObjectKey = Annotated[str, _path_rule(paths.check_object_key)]
KeyPrefix = Annotated[str, _path_rule(paths.check_key_prefix)]


class EnvironmentRequest(RequestModel):
    """Names an environment."""

    environment_id: Identifier


class KeyedRequest(EnvironmentRequest):
    """The base of calls that are safe to repeat only with an idempotency key."""

    idempotency_key: Identifier | None = None
    """Repeating the request with the same key returns the first result, and does nothing more."""


class AsUser(RequestModel):
    """The base of calls that run code or use files."""

    user: Annotated[str, Field(pattern=r"^[\w.@$-]{1,64}(:[\w.@$-]{1,64})?$")] | None = None
    """In a root image, act as this user: a name, an id or `name:group`. The default is the image's
    USER."""
