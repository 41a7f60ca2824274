"""The rules for paths inside an environment and for object keys."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterable, Set

from gateway_client.contract.errors import InvalidPath

WORKSPACE = "/workspace"
GLOBAL = "/__global__"
THREADS = "/threads"
SKILLS = "/skills"

OUTPUT_ROOTS = (WORKSPACE, GLOBAL)
WRITABLE_ROOTS = (*OUTPUT_ROOTS, "/tmp")
READ_ONLY_ROOTS = (THREADS, SKILLS)
TOOL_ROOTS = (*WRITABLE_ROOTS, *READ_ONLY_ROOTS)
BRIDGE_ROOTS = (WORKSPACE, SKILLS)

MAX_PATH_BYTES = 4000
MAX_NAME_BYTES = 255
MAX_KEY_BYTES = 1024
FOLDER_MODE = 0o755
# As microseconds, this is still a number that JavaScript reads exactly.
LATEST_SECONDS = 2**33

# Surrogates stand for the bytes of a name that is not UTF-8.
_FORBIDDEN_CHARACTERS = r"\x00-\x1f\x7f-\x9f\\\ud800-\udfff"
_FORBIDDEN = re.compile(f"[{_FORBIDDEN_CHARACTERS}]")
_QUOTED = re.compile(r"[^ -$&-~]")
_ESCAPE = re.compile(rb"%([0-9A-Fa-f]{2})")
_DOT_SEGMENT = re.compile(r"(?:\A|%2f|%5c)(?:\.|%2e){1,2}(?:\Z|%2f|%5c)", re.IGNORECASE)
# Most paths have none of this, and so need no look at each segment.
_UNUSUAL = re.compile(rf"[{_FORBIDDEN_CHARACTERS}%]|/\.{{0,2}}(?:/|\Z)")


def is_within(path: str, roots: Iterable[str]) -> bool:
    """Whether `path` is one of `roots` or lies below one."""
    for root in roots:  # noqa: SIM110 - `any` takes three times as long, for each file of a scan.
        if path.startswith(root) and path[len(root) : len(root) + 1] in "/":
            return True
    return False


def is_within_set(path: str, roots: Set[str]) -> bool:
    """Like `is_within`, in a time that does not grow with the number of roots."""
    return path in roots or not roots.isdisjoint(ancestors(path))


def ancestors(path: str) -> list[str]:
    """Return the folders above `path`, outermost first, without `/`."""
    found, end = [], 0
    while (end := path.find("/", end + 1)) > 0:
        found.append(path[:end])
    return found


def root_of(path: str) -> str:
    """Return a path's first segment, such as /workspace."""
    return "/" + path.split("/", 2)[1]


def is_plain(relative: str) -> bool:
    """Whether a file can have this path, and it stays in the folder where it starts."""
    encoded = relative.encode("utf-8", "surrogateescape")
    return len(encoded) <= MAX_PATH_BYTES and all(
        name not in (b"", b".", b"..") and len(name) <= MAX_NAME_BYTES and b"\0" not in name
        for name in encoded.split(b"/")
    )


def modified_us(status: os.stat_result) -> int:
    """Return a file's time in microseconds, clamped, since a command can set any time."""
    return min(max(status.st_mtime_ns // 1000, 0), LATEST_SECONDS * 10**6)


def quote(path: str) -> str:
    """Spell any path as an `original_path`: in ASCII, with `%XX` for `%` and for other bytes."""
    return _QUOTED.sub(_percent_encode, path)


def unquote(original_path: str) -> str:
    """Reverse `quote`. Bytes that are not UTF-8 become surrogates."""
    encoded = _ESCAPE.sub(lambda match: bytes.fromhex(match[1].decode()), original_path.encode())
    return encoded.decode("utf-8", "surrogateescape")


def check_original_path(original_path: str) -> str:
    """Return the canonical spelling of an `original_path`, or raise InvalidPath."""
    path = unquote(original_path)
    if not (is_within(path.rpartition("/")[0], OUTPUT_ROOTS) and is_plain(path[1:])):
        raise InvalidPath(f"must be the path of a file inside {', '.join(OUTPUT_ROOTS)}")
    return quote(path)


def check_path(path: str, roots: tuple[str, ...] = TOOL_ROOTS) -> str:
    """Return `path` without its trailing slash, or raise InvalidPath.

    The spelling is kept: only the sandbox knows whether a name exists in a form other than NFC.
    """
    if not path.startswith("/"):
        raise InvalidPath(f"must be an absolute path, such as {WORKSPACE}/report.md")
    path = path.removesuffix("/")
    if path:
        _check_segments(path[1:], MAX_PATH_BYTES - 1)
    if not is_within(path, roots):
        raise InvalidPath(f"must be inside {', '.join(roots)}")
    return path


def check_any_path(path: str) -> str:
    """Like `check_path`, for a path that only the sandbox can judge further."""
    return path if path == "/" else check_path(path, ("",))


def check_mount_path(path: str) -> str:
    """Return the NFC form of a place for an input file, or raise InvalidPath."""
    roots = (*OUTPUT_ROOTS, *READ_ONLY_ROOTS)
    checked = check_path(unicodedata.normalize("NFC", path), roots)
    if path.endswith("/") or checked in roots:
        raise InvalidPath("must name a file, not a folder")
    if checked.rpartition("/")[0] == THREADS:
        raise InvalidPath(f"must have the form {THREADS}/<thread id>/<file>")
    _check_name_lengths(checked)
    return checked


def check_workdir_path(path: str) -> str:
    """Return a place in a workdir that may be written or deleted, or raise InvalidPath."""
    checked = check_path(path, (WORKSPACE,))
    if checked == WORKSPACE:
        raise InvalidPath(f"must name something in {WORKSPACE}, not {WORKSPACE} itself")
    return checked


def check_object_key(key: str) -> str:
    """Return `key` if it is safe both as an S3 key and as a relative file path."""
    _check_segments(key, MAX_KEY_BYTES)
    _check_name_lengths(key)
    return key


def check_key_prefix(prefix: str) -> str:
    """Return `prefix` ending in a slash, so that `jobs/1` never covers `jobs/10/`."""
    bare = prefix.removesuffix("/")
    _check_segments(bare, MAX_KEY_BYTES // 2)
    _check_name_lengths(bare)
    return bare + "/"


def escape_path(path: str) -> str:
    """Spell a path that a command made so that it passes the rules. Ordinary ones are unchanged."""
    if not _UNUSUAL.search(path):
        return path
    return "/".join(map(escape_name, path.split("/")))


def escape_name(name: str) -> str:
    """Apply `escape_path` to one name."""
    if name.isprintable() and "%" not in name and "\\" not in name:
        return name
    escaped = _FORBIDDEN.sub(_percent_encode, name)
    return escaped.replace("%", "%25") if _DOT_SEGMENT.search(escaped) else escaped


def _percent_encode(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode("utf-8", "surrogateescape"))


def _check_segments(relative: str, max_bytes: int) -> None:
    if len(relative) * 4 <= max_bytes and not _UNUSUAL.search(f"/{relative}"):
        return
    if forbidden := _FORBIDDEN.search(relative):
        raise InvalidPath(f"must not hold a backslash or control character: {forbidden[0]!a}")
    if len(relative.encode()) > max_bytes:
        raise InvalidPath(f"must not be longer than {max_bytes} bytes")
    for segment in relative.split("/"):
        if not segment:
            raise InvalidPath("must not have an empty segment")
        if _DOT_SEGMENT.search(segment):
            raise InvalidPath("must not have a '.' or '..' segment, plain or URL-encoded")


def _check_name_lengths(path: str) -> None:
    if max(map(len, path.encode().split(b"/"))) > MAX_NAME_BYTES:
        raise InvalidPath(f"must not have a name longer than {MAX_NAME_BYTES} bytes")
