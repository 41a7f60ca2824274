"""Podman's own seccomp profile, without the x32 ABI.

No distribution ships x32 programs, so those calls are only a way into the kernel. The runtime also
compiles the profile for each ABI at every start, which takes milliseconds each.
"""

import hashlib
import json
from functools import lru_cache
from pathlib import Path

_X32 = "SCMP_ARCH_X32"


def without_x32(profile: str, folder: Path) -> Path | None:
    """Return a copy in `folder`, or None if Podman's profile is not a file that can be copied.

    The profile is read each time, so that the operator's changes apply to the next sandbox.
    """
    try:
        content = _narrowed(Path(profile).read_bytes())
        copy = folder / f"{hashlib.sha256(content).hexdigest()[:16]}.json"
        if not copy.exists() or copy.read_bytes() != content:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            copy.write_bytes(content)
    except (OSError, ValueError):
        return None
    return copy


@lru_cache(1)
def _narrowed(content: bytes) -> bytes:
    profile = json.loads(content)
    for each in profile.get("archMap") or ():
        each["subArchitectures"] = [arch for arch in each["subArchitectures"] or () if arch != _X32]
    return json.dumps(profile).encode()
