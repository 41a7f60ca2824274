"""The crash test's work on one daemon, for two hours or for the seconds given.

It fails if a call fails, if a result or a bill is wrong, or if anything that the daemon holds
keeps growing.
"""

import random
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import growth
from benchmarks.timing import meets
from gateway_client import routes
from tests.chaos.e2b_workload import E2bUser
from tests.chaos.workload import User
from tests.harness.daemon import Daemon
from tests.harness.installs import Account
from tests.harness.minio import Minio

_SEED = 1
_LONGEST_REST_SECONDS = 16
# Rows are kept for five minutes, so that the database is at its steady size within the run.
_SETTINGS = {
    f"cleanup.{name}_days": 5 / (24 * 60) for name in ("retention", "history", "audit_retention")
} | {"snapshots.default_expiry_seconds": 300, "snapshots.freeze_seconds": 0.3}


def main(minio: Minio, seconds: float) -> bool:
    counts: Counter[str] = Counter()
    dice = random.Random(_SEED)

    def settle(user: User) -> None:
        """Check each job and clear it away, as a Gateway does."""
        client = service.client
        for job in (*user.jobs, *user.children):
            environment_id = job.environment.environment_id
            [record] = client.admin(routes.PENDING_USAGE, environment_id=environment_id).records
            job.check(record, minio)
            client.mark_usage_settled(usage_ids=[record.id])
            for each in record.artifacts:
                minio.s3.delete_object(Bucket=minio.bucket, Key=each.object_key)
            counts.update(jobs=1, commands=len(job.acknowledged), writes=len(job.written))
            counts.update(pauses=len(record.running_intervals) - 1)
        for snapshot_id in user.snapshot_ids:
            client.delete_snapshot(snapshot_id, user_id=user.name)
        counts.update(forks=len(user.children), snapshots=len(user.snapshot_ids))
        user.jobs, user.children, user.snapshot_ids = [], [], []
        user.stop.wait(dice.uniform(0, _LONGEST_REST_SECONDS))

    service = Daemon("podman", minio.settings() | _SETTINGS, Account())
    inputs = [minio.put("/workspace/input", b"x" * 10**5)]
    users = [User(name, _SEED, service, inputs) for name in ("ada", "bob", "cy")]
    users.append(E2bUser("dee", _SEED, service))
    with service, ThreadPoolExecutor() as pool:
        working = [pool.submit(user.work, settle) for user in users]
        try:
            samples = growth.watch(
                service, seconds, lambda: [e.result() for e in working if e.done()]
            )
        finally:
            for user in users:
                user.stop.set()
        for each in working:
            each.result()
        service.assert_no_traceback()
    for user in users:
        counts.update(terminals=user.terminals, pauses_on_disk=user.pauses_on_disk)
    print(dict(counts))
    failed = sum(user.retries for user in users)
    return all([meets("calls that failed", failed, 0), growth.is_flat(samples)])


with tempfile.TemporaryDirectory() as folder, Minio(Path(folder)) as store:
    sys.exit(not main(store, float(sys.argv[1]) if sys.argv[1:] else 7200))
