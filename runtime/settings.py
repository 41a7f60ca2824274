"""What every component's settings model builds on."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationInfo,
    model_validator,
)


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        validate_default=True,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_blanks(cls, value: Any) -> Any:
        """A known key with nothing after it takes its default. So does an empty optional one."""
        if not isinstance(value, dict):
            return value
        blank = {
            name
            for name, field in cls.model_fields.items()
            if value.get(name) is None or (value[name] == "" and field.default is None)
        }
        return {name: item for name, item in value.items() if name not in blank}


def anchor(path: Path, info: ValidationInfo) -> Path:
    """A relative path is relative to the config file, which the validation context names."""
    base: Path = (info.context or {}).get("base", Path.cwd())
    return (base / path.expanduser()).resolve()


def _kubernetes_units(value: object) -> object:
    return f"{value}B" if isinstance(value, str) and value.endswith("i") else value


ConfigPath = Annotated[Path, AfterValidator(anchor)]
Size = Annotated[ByteSize, BeforeValidator(_kubernetes_units), Field(ge=0)]
"""A number of bytes, or a text such as `512Mi`, `2GiB` or `1GB`."""
Seconds = Annotated[float, Field(gt=0, le=10**8)]

KiB, MiB, GiB = ByteSize(2**10), ByteSize(2**20), ByteSize(2**30)


def size(count: int, unit: ByteSize) -> ByteSize:
    return ByteSize(count * unit)
