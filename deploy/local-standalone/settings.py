"""Fills in the blanks of .env.local, and prints its settings as a shell's exports."""

import secrets
import shlex
import sys
from pathlib import Path

from dotenv import set_key

from daemon.cli.env_file import read_env_file
from daemon.errors import ConfigError

EXAMPLE = Path(__file__).with_name("secret.example.env")


def complete(path: Path) -> dict[str, str]:
    if not path.exists():
        path.write_text(EXAMPLE.read_text())
    path.chmod(0o600)
    values = read_env_file(path)
    for name, default in read_env_file(EXAMPLE).items():
        if values.get(name):
            continue
        gateways = values.get(name.replace("EXEC_OBJECT_STORAGE_", "STORAGE_S3_"))
        values[name] = gateways or default or secrets.token_hex(20)
        set_key(path, name, values[name], quote_mode="never")
    return values


try:
    for name, value in complete(Path(sys.argv[1])).items():
        print("export", shlex.quote(f"{name}={value}"))
except (ConfigError, OSError) as error:
    sys.exit(f"error: {error}")
