"""Makes a daemon kill itself at the step that the file `armed` names."""

import functools
import os
import signal
from pathlib import Path

from runtime.backends.local.backend import LocalBackend
from runtime.backends.local.folder import SandboxFolder
from runtime.backends.local.podman import PodmanEngine
from runtime.backends.sandbox import Sandbox
from supervisor.environments.environment import Environment
from supervisor.environments.fork_barrier import ForkBarrier
from supervisor.environments.registry import Registry
from supervisor.environments.task import starting
from supervisor.environments.transfer.collection import Collection
from supervisor.snapshots.service import Snapshots
from supervisor.store import environments, snapshots, usage


def _is_now(state):
    return lambda _, row, *rest: row.state == state


def _goes(before, after):
    return lambda environment, row: (environment.state, row.state) == (before, after)


def _is_for(purpose):
    return lambda _, row, *rest: row.purpose == purpose


def _is_a_workspace(link, *_):
    return link.match("env_*/workspace")


# Each step: a function, whether to die before or after it, and on which of its calls.
STEPS = {
    "cold row stored": (Registry, "add", "before", _is_now("CREATING")),
    "warm sandbox claimed": (Registry, "reassign", "before", _is_now("WARM_BINDING")),
    "volume mounted": (SandboxFolder, "create_writable", "before", None),
    "folder made": (PodmanEngine, "launch", "before", None),
    "container started": (PodmanEngine, "launch", "after", None),
    "agent attached": (Sandbox, "start", "after", None),
    "inputs placed": (starting, "place_inputs", "after", None),
    "RUNNING stored": (Environment, "update", "before", _is_now("RUNNING")),
    "STOPPING stored": (Environment, "update", "before", _is_now("STOPPING")),
    "user code halted": (Sandbox, "halt", "after", None),
    "one artifact stored": (Collection, "_upload", "after", None),
    "all artifacts stored": (environments, "finish", "before", None),
    "usage not committed": (usage, "record", "after", None),
    "STOPPED stored": (Environment, "update", "before", lambda _, row: row.state == "STOPPED"),
    "container removed": (PodmanEngine, "discard", "after", None),
    "sandbox removed": (LocalBackend, "remove", "after", None),
}
SNAPSHOT_STEPS = {
    "snapshot's object stored": (Snapshots, "store_files", "after", _is_for("snapshot")),
    "snapshot's object deleted": (snapshots, "note_deleted", "before", None),
    "children running": (ForkBarrier, "begin", "after", None),
    "pause's object stored": (Snapshots, "store_files", "after", _is_for("pause")),
    "PAUSED stored": (Environment, "update", "before", _goes("RUNNING", "PAUSED")),
    "on disk": (Environment, "update", "before", lambda _, row: row.is_on_disk),
    "rollback stored": (Environment, "update", "before", _goes("RUNNING", "RESUMING")),
    "resumed from disk": (Environment, "update", "before", _goes("RESUMING", "RUNNING")),
}
# An ordinary user's daemon has no volumes and no freezer here.
if os.geteuid() == 0:
    STEPS["volume deleted"] = (LocalBackend, "_delete_volume", "after", None)
    SNAPSHOT_STEPS |= {
        "base filled": (LocalBackend, "seal_base", "before", None),
        "child's folder half made": (Path, "symlink_to", "after", _is_a_workspace),
        "frozen": (LocalBackend, "freeze", "after", None),
        "not yet thawed": (LocalBackend, "thaw", "before", None),
    }


def _arm(step, owner, name, when, applies):
    original, armed = getattr(owner, name), Path("armed")

    def die_if_due(moment, arguments):
        is_due = moment == when and (applies is None or applies(*arguments))
        if is_due and armed.exists() and armed.read_text() == step:
            armed.unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    async def finish(awaitable, arguments):
        result = await awaitable
        die_if_due("after", arguments)
        return result

    @functools.wraps(original)
    def wrapper(*arguments, **options):
        die_if_due("before", arguments)
        result = original(*arguments, **options)
        if hasattr(result, "__await__"):
            return finish(result, arguments)
        die_if_due("after", arguments)
        return result

    setattr(owner, name, wrapper)


def arm():
    for step, place in (STEPS | SNAPSHOT_STEPS).items():
        _arm(step, *place)
