"""Reads the variables that name a service."""

import os
from pathlib import Path

from dotenv import dotenv_values

from daemon.errors import ConfigError


def client_environ(env_file: Path | None) -> dict[str, str]:
    return {**os.environ, **(read_env_file(env_file) if env_file else {})}


def read_env_file(path: Path) -> dict[str, str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            values = dotenv_values(stream=file, interpolate=False)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: is not UTF-8 text; save it as UTF-8") from None
    return {name: value for name, value in values.items() if value is not None}
