"""`doctor`: tries what the daemon will need, without disturbing one that is running."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import trio

from daemon.cli.dev_config import dev_config
from daemon.config import Config, ConfigError, load_config
from daemon.logs import LogSettings, configure_logs
from daemon.service import open_backend, open_object_store, require_real_sandbox, unenforced_limits
from gateway_client.contract.errors import ExecServiceError
from runtime.probe import enforced_limits
from supervisor.objects.store import probe


class _Report:
    def __init__(self) -> None:
        self.has_failed = False

    def add(self, verdict: Literal["ok", "warn", "FAIL"], subject: str, text: str) -> None:
        self.has_failed |= verdict == "FAIL"
        for line in text.splitlines():
            print(f"{verdict:4}  {subject:8}  {line}", flush=True)


def run_checkup(
    path: Path | None, runtime: str | None, image: str | None, overrides: Sequence[str]
) -> int:
    configure_logs(LogSettings(level="error"), [])
    report = _Report()
    with tempfile.TemporaryDirectory(prefix="exec-doctor-") as scratch:
        try:
            if path:
                config = load_config(path)
            else:
                config = dev_config(Path(scratch), None, runtime, image, overrides)
        except ConfigError as error:
            report.add("FAIL", "config", str(error))
            return 1
        report.add(
            "ok", "config", str(path or "the defaults of dev; pass --config to check a file")
        )
        _check_secrets(report, config)
        _check_database(report, config.storage.path)
        trio.run(_check_sandbox, report, config, path is None)
        trio.run(_check_store, report, config)
    return int(report.has_failed)


def _check_secrets(report: _Report, config: Config) -> None:
    if config.auth.hmac_secret == config.auth.admin_token:
        mend = "give each its own value, such as one from `openssl rand -hex 32`"
        report.add("warn", "secrets", f"the HMAC secret is also the admin token; {mend}")
    else:
        report.add("ok", "secrets", "both are set and long enough")


def _check_database(report: _Report, path: Path) -> None:
    """The file is not opened, since a daemon may be using it."""
    nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
    if os.access(nearest, os.W_OK) and nearest.is_dir() != (nearest == path):
        report.add("ok", "database", str(path))
    else:
        report.add("FAIL", "database", f"{path} cannot be written; mend {nearest} or storage.dsn")


async def _check_sandbox(report: _Report, config: Config, is_dev: bool) -> None:
    local, instance_id = config.local, f"doctor-{secrets.token_hex(4)}"
    subject = "runtime"
    try:
        if not is_dev:
            require_real_sandbox(config)
        async with open_backend(config, instance_id, is_dev) as backend:
            await backend.check()
            report.add("ok", subject, local.runtime)
            subject = "image"
            images = [config.images.default, *config.images.allowed.values()]
            for image in reversed(images if local.runtime == "podman" else images[:1]):
                enforced = await enforced_limits(backend, image)
                name = image if local.runtime == "podman" else "the host's own programs"
                report.add("ok", subject, f"a sandbox ran a command, on {name}")
    except (ConfigError, ExecServiceError) as error:
        report.add("FAIL", subject, str(error))
        return
    finally:
        shutil.rmtree(local.runtime_root / instance_id, ignore_errors=True)
    if complaint := unenforced_limits(config, enforced):
        report.add("warn" if is_dev else "FAIL", "limits", complaint)
    else:
        report.add("ok", "limits", ", ".join(sorted(enforced)))


async def _check_store(report: _Report, config: Config) -> None:
    storage = config.object_storage
    try:
        async with open_object_store(storage) as store:
            await probe(store, storage.artifact_prefix)
    except ExecServiceError as error:
        mend = {
            "s3": "check object_storage.endpoint and the keys, and that the bucket exists",
            "directory": "check that object_storage.directory can be written",
        }
        report.add("FAIL", "store", f"{error}; {mend[storage.backend]}")
    else:
        report.add("ok", "store", f"wrote, read and deleted an object in {storage.location}")
