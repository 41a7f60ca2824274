"""The container that a sandbox gets, in the terms of Podman's own API.

It is spelled out because podman-py's keyword arguments drop several of these without a word.
"""

import os

from gateway_client.contract.errors import BackendUnavailable
from runtime.agent import places
from runtime.agent.image import DEFAULT_PATH, INTERPRETER_VARIABLES
from runtime.backends.base import SandboxSpec
from runtime.backends.bundle import AGENT_VARIABLES, agent_arguments
from runtime.backends.layout import ROOT_CAPABILITIES, shared_memory_bytes
from runtime.backends.local.folder import NAMESPACE_UID, SandboxFolder
from runtime.backends.local.root_layer import ID_COUNT
from runtime.backends.local.shared_memory import tmpfs_limits

INSTANCE_LABEL = "exec-service.instance"
SANDBOX_LABEL = "exec-service.sandbox"
OWNED, BORROWED = "localhost/exec-service-owned", "localhost/exec-service-borrowed"
"""The repositories under which registered images are pinned."""

_CPU_PERIOD_MICROSECONDS = 100_000
# Commands meet their own process limit first, which leaves the agent room to work.
_AGENT_PROCESSES = 16
_OPEN_FILES = 4096
_KEEP_ID = {"nsmode": "keep-id", "value": f"uid={NAMESPACE_UID},gid={NAMESPACE_UID}"}


def container_name(sandbox_id: str) -> str:
    return f"exec-{sandbox_id}"


def idle_spec(sandbox_id: str, image: str, instance_id: str) -> dict[str, object]:
    """A container that never starts."""
    return {
        "name": container_name(sandbox_id),
        "labels": {INSTANCE_LABEL: instance_id, SANDBOX_LABEL: sandbox_id},
        "image": image,
        "image_volume_mode": "ignore",
        "entrypoint": ["true"],
        "user": "0:0",
        "work_dir": "/",
        "netns": {"nsmode": "none"},
    }


def user_namespace(is_root: bool, host_uid: int | None, id_count: int) -> dict[str, object]:
    """Without a `host_uid`, Podman is rootless, and its id 0 is the daemon's own user."""
    if not is_root:
        return {"userns": {"nsmode": "host"} if host_uid else _KEEP_ID}
    ids = [{"container_id": 0, "host_id": host_uid or 0, "size": id_count}]
    return {"userns": {"nsmode": "private"}, "idmappings": {"UIDMap": ids, "GIDMap": ids}}


def container_spec(
    spec: SandboxSpec,
    folder: SandboxFolder,
    instance_id: str,
    id_count: int = ID_COUNT,
    allows_user_namespaces: bool = False,
) -> dict[str, object]:
    if spec.is_root and not folder.host_uid and os.geteuid() == 0:
        raise BackendUnavailable("the record of the sandbox's host ids is lost")
    resources, uid = spec.resources, folder.inner_uid
    processes = resources.processes + _AGENT_PROCESSES
    binds = [
        {
            "type": "bind",
            "source": str(mount.source),
            "destination": mount.target,
            "options": ["ro" if mount.read_only else "rw", "nosuid", "nodev", "rbind"],
        }
        for mount in (*folder.image_mounts(), *folder.mounts())
    ]
    # Podman's own /dev/shm has no limit on inodes, and from 4.7 on is read-only here. Podman knows
    # no option nr_inodes, but passes on whatever follows "size=".
    limits = tmpfs_limits(shared_memory_bytes(resources.memory_bytes))
    shared_memory = {
        "type": "tmpfs",
        "source": "tmpfs",
        "destination": "/dev/shm",
        "options": ["rw", "nosuid", "nodev", "noexec", "notmpcopyup", "mode=1777", limits],
    }
    return {
        "name": container_name(spec.sandbox_id),
        "labels": {INSTANCE_LABEL: instance_id, SANDBOX_LABEL: spec.sandbox_id},
        "image": spec.image,
        "image_volume_mode": "ignore",
        "entrypoint": places.PYTHON_COMMAND,
        "command": agent_arguments(spec.has_network, allows_user_namespaces),
        "init": False,
        "systemd": "false",
        "sdnotifyMode": "ignore",
        "healthconfig": {"Test": ["NONE"]},
        "work_dir": "/",
        "hostname": "sandbox",
        # The image's ENV is for user code. With LD_PRELOAD it could put that code in the agent.
        "unsetenvall": True,
        # PATH is for an operator's `podman exec`.
        "env": AGENT_VARIABLES | INTERPRETER_VARIABLES | {"PATH": DEFAULT_PATH},
        "env_host": False,
        "httpproxy": False,
        "user": f"{uid}:{uid}",
        "manage_password": False,
        **user_namespace(spec.is_root, folder.host_uid, id_count),
        "netns": {"nsmode": "default" if spec.has_network else "none"},
        "pidns": {"nsmode": "private"},
        "ipcns": {"nsmode": "private"},
        "utsns": {"nsmode": "private"},
        "use_image_hosts": True,
        "use_image_resolve_conf": not spec.has_network,
        "privileged": False,
        "cap_drop": ["ALL"],
        "cap_add": ROOT_CAPABILITIES if spec.is_root else (),
        "no_new_privileges": not spec.is_root,
        "sysctl": {"net.ipv4.ip_unprivileged_port_start": "0"} if spec.is_root else {},
        # SELinux keeps a labelled container from the daemon's socket, even on a relabelled mount.
        "selinux_opts": ["disable"],
        "read_only_filesystem": True,
        # Podman's own layer stays empty, so there is nothing to flush.
        "volatile": True,
        "read_write_tmpfs": False,
        "mounts": [*binds, shared_memory],
        "devices": [{"path": device} for device in spec.gpus],
        "resource_limits": {
            "memory": {"limit": resources.memory_bytes, "swap": resources.memory_bytes},
            "cpu": {
                "quota": round(resources.cpus * _CPU_PERIOD_MICROSECONDS),
                "period": _CPU_PERIOD_MICROSECONDS,
            },
            "pids": {"limit": processes},
        },
        "r_limits": [
            {"type": name, "soft": limit, "hard": limit}
            for name, limit in (("nofile", _OPEN_FILES), ("nproc", max(processes, 4096)))
        ],
        "stop_signal": 9,
        "log_configuration": {"driver": "k8s-file", "path": str(folder.agent_log), "size": 2**20},
    }
