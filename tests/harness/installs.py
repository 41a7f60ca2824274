import contextlib
import fcntl
import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from functools import cached_property
from pathlib import Path

from tests.harness.bytecode import share_bytecode
from tests.harness.scratch import SCRATCH

CHECKOUT = Path(__file__).parents[2]
LOCK = CHECKOUT / "requirements-dev.lock"
IMAGE = "localhost/exec-service-python"
UNPRIVILEGED = "exec-service-test"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "exec-service")


def run(*command, **options):
    ended = subprocess.run(command, capture_output=True, text=True, **options)
    assert ended.returncode == 0, f"{command}: {ended.stdout}{ended.stderr}"
    return ended.stdout


class Account:
    """Who runs a daemon, and which installation of it."""

    def __init__(self, program=None, name=None):
        self.program = program or Path(sys.executable).with_name("exec-service")
        self.options = {"env": dict(os.environ)}
        self.uid = os.geteuid()
        if name:
            user = pwd.getpwnam(name)
            self.uid = user.pw_uid
            variables = {"HOME": user.pw_dir, "PATH": "/usr/bin:/bin:/usr/sbin", "LANG": "C.UTF-8"}
            self.options = {
                "user": user.pw_uid,
                "group": user.pw_gid,
                "extra_groups": [],
                "cwd": "/",
                "env": variables | {"AWS_EC2_METADATA_DISABLED": "true"},
            }

    def run(self, *command, **options):
        return run(*command, **self.options, **options)

    def load_image(self, image=IMAGE):
        """Copy an image to this account's Podman."""
        wanted = run("podman", "image", "inspect", "--format={{.Id}}", image).strip()
        if wanted not in self.run("podman", "images", "--quiet", "--no-trunc", image):
            with subprocess.Popen(["podman", "save", image], stdout=subprocess.PIPE) as saving:
                self.run("podman", "load", "--quiet", stdin=saving.stdout)


class Installs:
    """The project built and installed outside the checkout, where any user can read it."""

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="exec-installs-", dir=SCRATCH))
        self.folder.chmod(0o755)
        return self

    def __exit__(self, *_):
        if "unprivileged" in vars(self):
            # This ends the process that keeps rootless Podman's namespaces alive. It also stops
            # all of that user's containers, so only the last test run that uses the account may.
            with self._account_lock, contextlib.suppress(BlockingIOError):
                fcntl.flock(self._account_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self.unprivileged.run("podman", "system", "migrate")
        shutil.rmtree(self.folder)

    def build(self, source):
        """By way of the source distribution, which must therefore be complete too."""
        target = Path(tempfile.mkdtemp(dir=self.folder))
        run("uv", "build", "--quiet", "--out-dir", target, source)
        [wheel] = target.glob("*.whl")
        return wheel

    def install(self, name, *requirements, locked=True):
        """Return the new virtual environment's `bin`."""
        venv = self.folder / name
        run("uv", "venv", "--quiet", "--python=/usr/bin/python3", venv)
        options = ["--constraint", LOCK] if locked else []
        run(
            *("uv", "pip", "install", "--quiet", "--link-mode=copy", "--python", venv),
            *(*options, *requirements),
            cwd=self.folder,
        )
        share_bytecode(venv, CHECKOUT)
        return venv / "bin"

    @cached_property
    def client_wheel(self):
        return self.build(CHECKOUT / "gateway_client")

    @cached_property
    def from_wheel(self):
        return self.install("wheel", self.build(CHECKOUT))

    @cached_property
    def unprivileged(self):
        self._account_lock = (CACHE / f"{UNPRIVILEGED}.lock").open("w")
        fcntl.flock(self._account_lock, fcntl.LOCK_SH)
        # That user cannot write bytecode there, and would compile all of it at every start.
        run(self.from_wheel / "python", "-Ic", "import daemon.cli.serve, supervisor.objects.s3")
        account = Account(self.from_wheel / "exec-service", UNPRIVILEGED)
        # Old versions of Podman would pick vfs, which copies the image for every container.
        storage = '[storage]\\ndriver = "overlay"\\n'
        folder = "~/.config/containers"
        account.run("sh", "-c", f"mkdir -p {folder} && printf '{storage}' > {folder}/storage.conf")
        account.load_image()
        return account

    @cached_property
    def podman5(self):
        """This user, with the Podman 5 that scripts/test installs."""
        account = Account()
        account.options["env"]["PATH"] = f"{CACHE}/podman5/isolated:{os.environ['PATH']}"
        assert account.run("podman", "--version").startswith("podman version 5.")
        account.load_image()
        return account
