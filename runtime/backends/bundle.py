"""Packs the agent into one file that a backend mounts into a sandbox."""

import hashlib
import io
import marshal
import zipfile
from functools import cache
from importlib.resources import files
from importlib.util import MAGIC_NUMBER
from pathlib import Path

from runtime.agent import places
from runtime.agent.seccomp import ALLOW_OPTION

# -I and -S keep everything that user code can write off the agent's import path.
AGENT_COMMAND = ("python3", "-I", "-S", "-X", "utf8", places.BUNDLE)


def agent_arguments(has_network: bool, allows_user_namespaces: bool = False) -> tuple[str, ...]:
    """What follows the interpreter in a local agent's command."""
    options = [ALLOW_OPTION] if allows_user_namespaces else []
    return (*AGENT_COMMAND[1:], *options, "direct" if has_network else "proxy")


AGENT_VARIABLES = {"HOME": places.HOME, "USER": "sandbox", "LOGNAME": "sandbox", "LANG": "C.UTF-8"}

# Importing each module from the zip file would take a fifth of the agent's start, so the bytecode
# of all of them is one member: the magic number, the index's length, the index, and the code.
# The argument names a program of a Pod's second container or of the bridge, or else the agent's
# network.
_MAIN = b"""import marshal, sys
from importlib.machinery import ModuleSpec
from importlib.util import MAGIC_NUMBER

class Compiled:
    def __init__(self, bytecode):
        start = 8 + int.from_bytes(bytecode[4:8], "big")
        self.index, self.code = marshal.loads(bytecode[8:start]), bytecode[start:]

    def find_spec(self, name, path, target=None):
        if name in self.index:
            return ModuleSpec(name, self, is_package=self.index[name][0])

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        exec(marshal.loads(self.code[self.index[module.__name__][1] :]), vars(module))

bytecode = __loader__.get_data("bytecode")
if bytecode.startswith(MAGIC_NUMBER):
    sys.meta_path.insert(0, Compiled(memoryview(bytecode)))

program = sys.argv[-1]
if program in ("hold", "relay", "end", "renew"):
    from runtime.agent import helper
    getattr(helper, program)()
elif program == "volumes":
    from runtime.agent import volumes
    volumes.main()
elif program == "tunnel":
    from runtime.agent import tunnel
    tunnel.main()
elif program == "file_job":
    from runtime.agent import file_jobs
    file_jobs.main()
else:
    import gc
    gc.disable()
    from runtime.agent import main
    gc.freeze()
    gc.enable()
    main.main(program)
"""

KERNEL_FOLDER = "runtime/agent/kernel/"
"""The part of the bundle that runs as user code, on the image's Python."""
_DAEMON_ONLY = ("runtime/protocol/channel.py", "runtime/protocol/version0.py")

# The header of a .pyc that is never compared with its source.
_BYTECODE_HEADER = MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)


@cache
def agent_bundle() -> bytes:
    """An image with the daemon's own version of Python runs the bytecode, any other the source."""
    archive, index, compiled = io.BytesIO(), {}, bytearray()
    with zipfile.ZipFile(archive, "w") as bundle:
        for name, source in agent_sources().items():
            code = compile(source, f"{places.BUNDLE}/{name}", "exec", dont_inherit=True)
            bundle.writestr(name, source)
            if name == "__main__.py" or name.startswith(KERNEL_FOLDER):
                bundle.writestr(f"{name}c", _BYTECODE_HEADER + marshal.dumps(code))
            else:
                module = name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
                index[module] = name.endswith("/__init__.py"), len(compiled)
                compiled += marshal.dumps(code)
        head = marshal.dumps(index)
        bundle.writestr("bytecode", MAGIC_NUMBER + len(head).to_bytes(4) + head + compiled)
    return archive.getvalue()


@cache
def agent_version() -> str:
    """A hash of the agent's code, so that a warm sandbox with older code is not handed out."""
    return hashlib.sha256(repr(sorted(agent_sources().items())).encode()).hexdigest()


@cache
def agent_sources() -> dict[str, bytes]:
    """The bundle's source files, by their names in it."""
    members = {"__main__.py": _MAIN}
    for package in ("runtime", "gateway_client", "gateway_client/contract"):
        members[f"{package}/__init__.py"] = b""
    for name in ("archives.py", "errors.py", "exclusions.py", "git_index.py", "paths.py"):
        source = files("gateway_client.contract").joinpath(name)
        members[f"gateway_client/contract/{name}"] = source.read_bytes()
    root = Path(places.__file__).parents[2]
    for package in ("runtime/protocol", "runtime/agent"):
        for path in sorted((root / package).rglob("*.py")):
            if (name := str(path.relative_to(root))) not in _DAEMON_ONLY:
                members[name] = path.read_bytes()
    members["runtime/protocol/__init__.py"] = b"IS_BUNDLED = True\n"
    return members
