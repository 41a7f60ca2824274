"""Runs `exec-service` in a fork of a process that has imported it, since that takes seconds."""

import multiprocessing
import os
import signal
import subprocess
import sys
from multiprocessing.connection import wait

from daemon.__main__ import main

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["pytest", "daemon.cli.serve", "supervisor.objects.s3", "runtime.kubernetes.backend", __name__]
)


class Fork:
    """As much of a Popen as the tests use."""

    def __init__(self, arguments, cwd, env, log, prepare=None):
        self.args = [str(each) for each in arguments]
        self._process = CONTEXT.Process(target=_run, args=(self.args, cwd, env, log, prepare))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        if self.poll() is None and not wait([self._process.sentinel], timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        self._process.join()
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run(arguments, cwd, env, log, prepare):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv[1:] = arguments
    if prepare:
        prepare()
    main()
