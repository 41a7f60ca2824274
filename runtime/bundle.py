"""Packs the agent into one file that a backend mounts into a sandbox."""

import io
import zipfile
from functools import cache
from importlib.resources import files

from runtime.agent import places

# -I and -S keep everything that user code can write off the agent's import path.
AGENT_COMMAND = ("python3", "-I", "-S", "-X", "utf8", places.BUNDLE)

AGENT_VARIABLES = {"HOME": places.HOME, "USER": "sandbox", "LOGNAME": "sandbox", "LANG": "C.UTF-8"}

# Without an argument it is the local agent. The others are a Pod's programs.
_MAIN = b"""import sys
program = sys.argv[-1]
if program in ("hold", "relay", "end"):
    from runtime.agent import helper
    getattr(helper, program)()
elif program == "volumes":
    from runtime.agent import volumes
    volumes.main()
else:
    from runtime.agent import main
    main.main(is_in_pod=program == "pod")
"""


@cache
def agent_bundle() -> bytes:
    """The same sources give the same bytes, by which an outdated spare is known."""
    members = {"__main__.py": _MAIN}
    for package in ("runtime", "gateway_client", "gateway_client/contract"):
        members[f"{package}/__init__.py"] = b""
    for name in ("errors.py", "paths.py"):
        source = files("gateway_client.contract").joinpath(name)
        members[f"gateway_client/contract/{name}"] = source.read_bytes()
    for source in files("runtime.agent").iterdir():
        if source.name.endswith(".py"):
            members[f"runtime/agent/{source.name}"] = source.read_bytes()
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as bundle:
        for name, content in sorted(members.items()):
            bundle.writestr(zipfile.ZipInfo(name), content)
    return archive.getvalue()
