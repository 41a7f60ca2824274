import contextlib
import glob
import os
import pwd
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.harness.installs import run
from tests.harness.scratch import SCRATCH
from tests.harness.waiting import wait_for


class Postgres:
    """A server of its own, which listens only on a socket in its folder."""

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="exec-postgres-", dir=SCRATCH))
        self._as_owner = {"cwd": "/"}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, -1)
            self._as_owner |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        initdb = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"))
        self._programs = Path(initdb).parent
        options = ["--username=test", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"]
        run(initdb, *options, self.folder / "data", **self._as_owner)
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        command = [self._programs / "postgres", "-D", self.folder / "data", "-k", self.folder]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen([*command, "-h", ""], stderr=log, **self._as_owner)
        wait_for(self._is_ready, "PostgreSQL")

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        self.process.wait(60)

    def new_database(self):
        name = f"test_{secrets.token_hex(6)}"
        with self._connect() as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"postgresql://test@/{name}?host={self.folder}"

    def dump(self, url):
        return run(
            (self._programs / "postgres").resolve().with_name("pg_dump"),
            "--inserts",
            "--no-owner",
            url,
        )

    def _connect(self):
        return psycopg.connect(host=self.folder, user="test", dbname="postgres", autocommit=True)

    def _is_ready(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with contextlib.suppress(psycopg.OperationalError), self._connect():
            return True
