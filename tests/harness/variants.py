"""Other images and OCI runtimes, for `pytest tests/conformance --variant NAME`."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass

from tests.harness import images
from tests.harness.installs import IMAGE, run

# What a test can be marked as needing.
FEATURES = {
    "python": "the image's own Python, with the default image's packages",
    "bash": "bash's own syntax and behaviour",
    "tools": "curl, git and the default image's other programs",
    "non_root": "a user whom modes and mounts bind, and file tools confined to their roots",
    "linux": "the host's kernel, where docs/runtimes.md says that gVisor differs",
    "workdirs": "a workdir, which a root image cannot have",
    "no_variant": "a daemon or an image of its own, so every variant leaves it out",
}


@dataclass(frozen=True)
class Variant:
    running: Callable
    """Takes a daemon, and gives a context in which it runs."""
    lacks: set[str]


def _under_gvisor(daemon):
    version = re.search(r"20\d{6}", run("runsc", "--version"))[0]
    assert version >= "20240729", f"runsc {version} is too old; put Debian 13's first on PATH"
    daemon.offer_gvisor()
    for name in ("small", "cramped"):
        key = f"resource_classes.{name}"
        daemon.settings[key] = daemon.settings[key] | {"runtime": "gvisor"}
    return daemon


def _without_python(daemon):
    install = "RUN apt-get -qq update && apt-get -qq install -y --no-install-recommends curl git"
    daemon.settings["images.default"] = images.derived(images.debian(), [install])
    return daemon


def _in_busybox(daemon):
    daemon.settings["images.default"] = images.busybox()
    return daemon


@contextlib.contextmanager
def _as_root(daemon):
    daemon.settings["warm_pools.pools"] = []
    with daemon:
        daemon.client.add_image("root", reference=IMAGE, root=True, warm=1)
        daemon.create_options["image_ref"] = "root"
        yield


VARIANTS = {
    "gvisor": Variant(_under_gvisor, {"linux"}),
    "no-python": Variant(_without_python, {"python"}),
    "busybox": Variant(_in_busybox, {"python", "bash", "tools"}),
    "root": Variant(_as_root, {"non_root", "workdirs"}),
}
