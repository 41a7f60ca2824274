"""Packs the agent into one file that a backend mounts into a sandbox."""

import io
import zipfile
from functools import cache
from importlib.resources import files

from runtime.agent import places

# -I and -S keep everything that user code can write off the agent's import path.
AGENT_COMMAND = ("python3", "-I", "-S", "-X", "utf8", places.BUNDLE)

AGENT_VARIABLES = {"HOME": places.HOME, "USER": "sandbox", "LOGNAME": "sandbox", "LANG": "C.UTF-8"}


@cache
def agent_bundle() -> bytes:
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as bundle:
        bundle.writestr("__main__.py", "from runtime.agent.main import main\nmain()\n")
        for package in ("runtime", "gateway_client", "gateway_client/contract"):
            bundle.writestr(f"{package}/__init__.py", "")
        for name in ("errors.py", "paths.py"):
            source = files("gateway_client.contract").joinpath(name)
            bundle.writestr(f"gateway_client/contract/{name}", source.read_bytes())
        for source in files("runtime.agent").iterdir():
            if source.name.endswith(".py"):
                bundle.writestr(f"runtime/agent/{source.name}", source.read_bytes())
    return archive.getvalue()
