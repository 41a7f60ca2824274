"""Users who work, retry as a Gateway should, and remember what the service acknowledged."""

import hashlib
import random
import threading
import time
from dataclasses import dataclass, field
from functools import partial

import pytest

from gateway_client import EnvironmentRef, SyncComputeClient, errors
from tests.harness.waiting import wait_for

_TIMEOUT_SECONDS = 240


@dataclass
class Job:
    environment: EnvironmentRef
    written: dict = field(default_factory=dict)
    """The SHA-256 of each file."""
    acknowledged: list = field(default_factory=list)
    """The commands that were answered, each of which adds its line to `tally`."""
    unanswered: set = field(default_factory=set)
    """Those that could not be repeated, and so ran once or not at all."""
    pauses: list = field(default_factory=list)
    """From each pause's answer to the first call to resume it."""
    asked_at: float = 0
    done_at: float = 0
    ended: object = None
    was_removed: bool = False
    """By the test, so its loss is allowed."""
    was_killed: bool = False
    parent: "Job | None" = None

    def check(self, record, minio):
        """Compare the usage record and the stored files with what was acknowledged."""
        ended = self.ended
        assert record.runtime_seconds == ended.usage.runtime_seconds
        assert record.artifacts == ended.artifacts
        assert self.was_killed or not record.usage_estimated
        billed = [(start.timestamp(), end.timestamp()) for start, end in record.running_intervals]
        assert record.runtime_seconds == pytest.approx(sum(b - a for a, b in billed), abs=1e-4)
        for start, end in billed:
            assert self.asked_at <= start <= end <= self.done_at
            assert all(end <= paused or resumed <= start for paused, resumed in self.pauses)
        if not (self.was_killed or self.parent):
            assert record.runtime_seconds >= sum(map(_sleep_of, self.acknowledged))
        if ended.artifacts_lost:
            assert self.was_removed
            return
        stored = minio.contents(ended)
        assert self.written.items() <= {(path, _sha256(stored[path])) for path in stored}
        assert ended.deleted_paths == []
        lines = stored.get("/workspace/tally", b"").decode().split()
        assert len(lines) == len(set(lines))
        answered = [each for each in lines if each not in self.unanswered]
        assert answered[: len(self.acknowledged)] == self.acknowledged
        if self.parent:
            assert record.command_count == 0
        elif not self.was_killed:
            assert answered == self.acknowledged
            assert len(lines) <= record.command_count <= len(answered) + len(self.unanswered)


def _sleep_of(key):
    return int(key, 16) % 40 / 100


def _sha256(content):
    return hashlib.sha256(content).hexdigest()


class User:
    """Works through the Python client."""

    def __init__(self, name, seed, service, inputs):
        self.name, self._service, self._inputs = name, service, inputs
        self._random = random.Random(f"{seed} {name}")
        self._client = SyncComputeClient(service.url, service.secret, retry_seconds=0)
        self._weights = {self._write: 8, self._command: 8, self._pause: 2}
        self._weights |= {self._terminal: 2, self._snapshot: 1, self._fork: 1}
        self.jobs, self.children, self.retries, self.terminals = [], [], 0, 0
        self.snapshot_ids, self.pauses_on_disk = [], 0
        self.stop = threading.Event()

    def work(self, after_each=lambda user: None):
        with self._client:
            while not self.stop.is_set():
                self._do_job()
                after_each(self)

    def _do_job(self):
        asked_at = time.time()
        self.jobs.append(job := Job(self._create(), asked_at=asked_at))
        steps, weights = zip(*self._weights.items(), strict=True)
        try:
            for step in self._random.choices(steps, weights, k=self._random.randint(2, 6)):
                step(job)
        except (errors.EnvironmentNotRunning, errors.SandboxRestarted):
            assert job.was_killed
        job.ended, job.done_at = self._destroy(job.environment), time.time()

    def _create(self):
        options = {"user_id": self.name, "thread_id": "t", "input_objects": self._inputs}
        options["resource_class"] = self._random.choice(["small", "small", "medium"])
        return self._retry(self._client.create_environment, idempotency_key=self._key(), **options)

    def _destroy(self, environment):
        return self._retry(self._client.destroy_environment, environment)

    def _write(self, job):
        path = f"/workspace/{self._key()}"
        content = self._random.randbytes(self._random.choices([10, 10**5, 9 * 2**20], [9, 9, 1])[0])
        self._upload(job.environment, path, content)
        job.written[path] = _sha256(content)

    def _upload(self, environment, path, content):
        self._retry(self._client.upload_file, environment, path, content, idempotency_key=path)

    def _script(self, key):
        return f"echo {key} >> tally; sleep {_sleep_of(key)}; echo {key}"

    def _command(self, job):
        key, execute = self._key(), self._client.execute_command
        ran = self._retry(execute, job.environment, self._script(key), idempotency_key=key)
        assert ran.stdout == f"{key}\n" or job.was_killed
        job.acknowledged.append(key)

    def _terminal(self, job):
        """The script is typed once, and its answer read once, however often the socket drops."""
        key, client, connections, screen = self._key(), self._client, [None], bytearray()
        opened = self._retry(client.open_terminal, job.environment, "sh", idempotency_key=key)
        to_type = [f"{self._script(key)}-end; exit\r".encode()]

        def converse():
            target = (job.environment, opened.terminal_id)
            with client.connect_terminal(*target, resume=connections[-1]) as terminal:
                connections.append(terminal)
                if to_type:
                    terminal.send(to_type.pop())
                while part := terminal.receive(_TIMEOUT_SECONDS):
                    screen.extend(part)

        try:
            self._retry(converse)
        except errors.TerminalNotFound:
            assert job.was_killed
        if screen.count(f"{key}-end\r\n".encode()) == 1:
            job.acknowledged.append(key)
        else:
            assert job.was_killed, screen
            job.unanswered.add(key)
        self.terminals += 1

    def _pause(self, job):
        self._retry(self._client.pause_environment, job.environment)
        self._stay_paused(job)
        self._retry(self._client.resume_environment, job.environment)

    def _stay_paused(self, job):
        """One pause in three lasts until its sandbox has gone, and with it its task."""
        began = time.time()
        time.sleep(self._random.uniform(0, 0.6))
        if self._random.random() < 1 / 3:
            folder = partial(self._service.sandbox_folder, job.environment.environment_id)
            wait_for(lambda: job.was_killed or not folder(), "the move to disk", _TIMEOUT_SECONDS)
            self.pauses_on_disk += 1
        job.pauses.append((began, time.time()))

    def _snapshot(self, job):
        take = self._client.snapshot_environment
        taken = self._retry(take, job.environment, idempotency_key=self._key())
        self.snapshot_ids.append(taken.snapshot_id)

    def _fork(self, job):
        fork, asked_at = self._client.fork_environment, time.time()
        [environment] = self._retry(fork, job.environment, idempotency_key=self._key())
        child = Job(environment, dict(job.written), list(job.acknowledged), parent=job)
        child.unanswered, child.asked_at = set(job.unanswered), asked_at
        self.children.append(child)
        child.ended, child.done_at = self._destroy(environment), time.time()

    def _key(self):
        return self._random.randbytes(8).hex()

    def _retry(self, call, *arguments, **options):
        give_up = time.monotonic() + _TIMEOUT_SECONDS
        while True:
            try:
                return call(*arguments, **options)
            except (errors.ComputeUnavailable, errors.ArtifactUploadFailed):
                if time.monotonic() > give_up:
                    raise
            self.retries += 1
            time.sleep(0.1)
