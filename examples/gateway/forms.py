"""Checks what the page sends. A field's description is what the user reads if it is wrong."""

import unicodedata
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from quart import request

from gateway_client import errors

AnyForm = TypeVar("AnyForm", bound="Form")


class Form(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


async def read_form(kind: type[AnyForm]) -> AnyForm:
    """Another site's page cannot send JSON here, since no response allows it that."""
    names = ", ".join(kind.model_fields) or "none"
    advice = f"Send a JSON object, as application/json. Its fields are: {names}."
    if request.is_json:
        try:
            return kind.model_validate_json(await request.get_data())
        except ValidationError as error:
            where = error.errors()[0]["loc"]
            if where and (field := kind.model_fields.get(str(where[0]))):
                advice = field.description or advice
    raise errors.InvalidRequest(advice)


def check_thread_name(name: str) -> str:
    is_plain = name.isprintable() and unicodedata.is_normalized("NFC", name)
    if not is_plain or not 1 <= len(name) <= 60 or name[0] == "." or {"/", "\\"} & set(name):
        raise errors.InvalidRequest(
            "A thread's name has 1 to 60 printable characters, no slash, and no dot at its start."
        )
    return name
