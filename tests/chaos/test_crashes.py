import contextlib
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway_client import State, routes
from tests.chaos.armed import STEPS, arm
from tests.chaos.e2b_workload import E2bUser
from tests.chaos.workload import User
from tests.harness.daemon import Daemon, delete_folder, mounts_below
from tests.harness.minio import Minio
from tests.harness.waiting import wait_for

SNAPSHOTS = "jobs/snapshots/"
SETTINGS = {
    "cleanup.interval_seconds": 2,
    # About half of the pauses last longer.
    "snapshots.freeze_seconds": 0.3,
    "snapshots.max_per_user": 10_000,
}


class Chaos:
    def __init__(self, service, minio, users, seed):
        self.service, self.minio, self.users = service, minio, users
        self.random = random.Random(seed)
        self.done = Counter()

    def kill_at(self, step):
        """With no step, at a random moment."""
        time.sleep(self.random.uniform(0.2, 1.5))
        if step:
            (self.service.folder / "armed").write_text(step)
        else:
            self.service.process.kill()
        assert self.service.process.wait(120) == -signal.SIGKILL, self.service.log_text()[-3000:]
        self.done["kills"] += 1

    def lose_a_sandbox(self, with_files):
        """While the daemon is down."""
        running = [user.jobs[-1] for user in self.users if user.jobs and not user.jobs[-1].ended]
        for job in self.random.sample(running, min(len(running), 1)):
            job.was_killed = True
            job.was_removed |= with_files
            environment_id = job.environment.environment_id
            with contextlib.suppress(OSError, TypeError):
                self.service.kill_agent(environment_id)
            if with_files and (folder := self.service.sandbox_folder(environment_id)):
                delete_folder(folder)
            self.done["workspaces removed" if with_files else "sandboxes killed"] += 1

    def run(self, kills, still_working):
        steps = [*STEPS, *[None] * (len(STEPS) // 3)]
        self.random.shuffle(steps)
        for number in range(kills):
            self.kill_at(steps[number % len(steps)])
            if number % 4 == 1:
                self.lose_a_sandbox(with_files=number % 8 == 1)
            self.service.start()
            if number % 5 == 2:
                time.sleep(self.random.uniform(0, 1))
                self.minio.stop()
                time.sleep(self.random.uniform(0.5, 3))
                if number % 10 == 2:
                    self.service.restart()
                    self.done["kills without a store"] += 1
                self.minio.start()
                self.done["store outages"] += 1
            still_working()


def every(service, route, listed, cursor):
    position = {}
    while True:
        page = service.client.admin(route, limit=1000, **position)
        yield from getattr(page, listed)
        position = {cursor: getattr(page, f"next_{cursor}")}
        if position[cursor] is None:
            return


def with_its_log(service, row):
    lines = (each for each in service.log_text().splitlines() if row.environment_id in each)
    return "\n".join([str(row), *lines])


def descriptors(pid):
    """Without sockets to HTTP peers, which pools open and close as they like."""
    peers = {f"socket:[{line.split()[9]}]" for line in open(f"/proc/{pid}/net/tcp")}  # noqa: SIM115
    found = []
    for name in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            found.append(os.readlink(f"/proc/{pid}/fd/{name}"))
    return [each for each in found if each not in peers and "exec_service.db" not in each]


def check_snapshots(service, minio, users):
    """Exactly those that were acknowledged exist, with their objects. Then all are deleted."""

    def sizes():
        listed = minio.s3.list_objects_v2(Bucket=minio.bucket, Prefix=SNAPSHOTS).get("Contents", [])
        return {each["Key"].removeprefix(SNAPSHOTS): each["Size"] for each in listed}

    owned = {user: service.client.list_snapshots(user_id=user.name).snapshots for user in users}
    expected = {each.snapshot_id: each.size_bytes for own in owned.values() for each in own}
    wait_for(lambda: sizes() == expected, "the objects of forks and pauses to go", 60)
    for user, own in owned.items():
        assert [each.snapshot_id for each in reversed(own)] == user.snapshot_ids
        for each in own:
            service.client.delete_snapshot(each.snapshot_id, user_id=user.name)
    wait_for(lambda: not sizes(), "the snapshots' objects to go", 60)


@pytest.mark.timeout(0)
def test_crashes_lose_no_result_and_bill_once(tmp_path, kills, seed):
    with Minio(tmp_path) as minio:
        service = Daemon("podman", minio.settings() | SETTINGS)
        service.prepare = arm
        inputs = [minio.put("/workspace/input", b"x" * 10**5)]
        users = [User(name, seed, service, inputs) for name in ("ada", "bob", "cy")]
        users.append(e2b_user := E2bUser("dee", seed, service))
        with service, ThreadPoolExecutor() as pool:
            wait_for(service.warm_ids, "a warm sandbox")
            at_rest = descriptors(service.process.pid)
            working = [pool.submit(user.work) for user in users]
            chaos = Chaos(service, minio, users, seed)
            try:
                chaos.run(kills, lambda: [each.result() for each in working if each.done()])
                # The last daemon does some whole jobs, so that a leak of its own would show.
                goal = sum(len(user.jobs) for user in users) + 9
                wait_for(lambda: sum(len(user.jobs) for user in users) >= goal, "more jobs", 120)
            finally:
                for user in users:
                    user.stop.set()
            for each in working:
                each.result()

            done = (job for user in users for job in (*user.jobs, *user.children))
            jobs = {job.environment.environment_id: job for job in done}
            records = list(every(service, routes.PENDING_USAGE, "records", "after_id"))
            assert sorted(record.environment_id for record in records) == sorted(jobs)
            for record in records:
                jobs[record.environment_id].check(record, minio)
            rows = list(every(service, routes.ENVIRONMENTS, "environments", "before_id"))
            others = [row for row in rows if row.user_id and row.environment_id not in jobs]
            for row in others:
                assert row.state == State.FAILED, with_its_log(service, row)
            assert any(job.acknowledged for job in e2b_user.jobs)
            check_snapshots(service, minio, users)

            # Creates that came side by side have made the pool grow.
            [warm_pool] = service.client.admin(routes.WARM_POOLS).pools
            service.client.admin(routes.RESIZE_POOL, pool_key=warm_pool.pool_key, min_idle=1)

            def only_a_warm_sandbox_is_left():
                warm_ids = service.warm_ids()
                folders = {folder.name for folder in service.sandbox_folders()}
                containers = {name.removeprefix("exec-") for name in service.containers()}
                mounted = {target.split("/")[-2] for target in mounts_below(service.folder)}
                return len(warm_ids) == 1 and warm_ids == folders == containers >= mounted

            wait_for(only_a_warm_sandbox_is_left, "containers and folders to go", 60)
            pid = service.process.pid
            wait_for(
                lambda: len(descriptors(pid)) <= len(at_rest),
                f"the descriptors {descriptors(pid)} to be as few as {at_rest}",
            )
            service.assert_no_traceback()

    print(
        f"\nseed {seed}: {dict(chaos.done)}; {len(jobs)} jobs, {len(others)} failed starts,",
        f"{sum(len(job.written) for job in jobs.values())} writes,",
        f"{sum(len(job.acknowledged) for job in jobs.values())} commands,",
        f"{sum(user.terminals for user in users)} terminals,",
        f"{len(e2b_user.jobs)} jobs through E2B's API,",
        f"{sum(len(user.children) for user in users)} forks,",
        f"{sum(len(user.snapshot_ids) for user in users)} snapshots,",
        f"{sum(len(record.running_intervals) - 1 for record in records)} pauses,",
        f"{sum(user.pauses_on_disk for user in users)} of them until it was on disk,",
        f"{sum(user.retries for user in users)} retries,",
        f"{sum(job.ended.artifacts_lost for job in jobs.values())} reported losses",
    )
