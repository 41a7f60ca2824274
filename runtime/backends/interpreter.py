"""The agent's own interpreter: a copy of a Python at hand, which any image can run."""

import ast
import hashlib
import shutil
import sys
from functools import cache
from importlib.resources import files
from pathlib import Path

import trio

from runtime.backends.bundle import KERNEL_FOLDER, agent_sources

# What Python and its library import only when they need it.
_IMPORTED_LATE = (
    *("ast", "copy", "grp", "gzip", "linecache", "pkgutil", "pwd", "runpy", "traceback"),
    *("warnings", "zipimport", "zlib"),
    *(f"encodings.{name}" for name in ("ascii", "cp437", "idna", "latin_1", "utf_8_sig")),
)


def copy_command(python: str, target: str) -> list[str]:
    """The command with which `python` copies itself into the folder `target`."""
    script = files("runtime.backends").joinpath("interpreter_script.py").read_text()
    return [python, "-I", "-S", "-X", "frozen_modules=off", "-c", script, target, *_modules()]


async def install(folder: Path) -> Path:
    """Copy the daemon's own Python into `folder`, under a hash of its content. Raises OSError."""
    new = folder / "new"
    shutil.rmtree(new, ignore_errors=True)
    command = copy_command(sys.executable, str(new))
    ended = await trio.run_process(command, capture_stderr=True, check=False)
    if ended.returncode:
        shutil.rmtree(new, ignore_errors=True)
        # On a full disk an agent must still start, to collect files. An earlier copy will do.
        if earlier := [*await trio.Path(folder).glob("*")]:
            return Path(earlier[0])
        raise OSError(ended.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return await trio.to_thread.run_sync(_name_by_content, new)


def _name_by_content(new: Path) -> Path:
    """A copy that is there stays, since sandboxes have it mounted, unless a crash damaged it."""
    named = new.with_name(_digest(new))
    if _digest(named) == named.name:
        shutil.rmtree(new)
        return named
    shutil.rmtree(named, ignore_errors=True)
    return new.rename(named)


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        digest.update(bytes(path.relative_to(folder)) + path.read_bytes())
    return digest.hexdigest()[:16]


@cache
def _modules() -> list[str]:
    names = set(_IMPORTED_LATE)
    for path, source in agent_sources().items():
        for node in () if path.startswith(KERNEL_FOLDER) else ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names.update(each.name for each in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module:
                names.add(node.module)
    return sorted(name for name in names if name.partition(".")[0] in sys.stdlib_module_names)
