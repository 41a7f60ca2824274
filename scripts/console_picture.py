"""Takes the manual's pictures of the console, on a real daemon with a made-up history."""

import contextlib
import random
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import apsw

from gateway_client import errors
from tests.harness.browser import await_panels, chromium, sign_in
from tests.harness.daemon import Daemon

_SETTINGS = {"object_storage.max_artifact_object_bytes": "20Mi"}
_JOBS = {
    "user-12": "python3 -c 'held = b\"x\" * 900 * 2**20\nwhile True: pass'",
    "user-31": "head -c 700M /dev/zero > /tmp/reads; sleep 600",
    "user-47": "sleep 600",
}
_FAILING_JOB = (
    "seq 50000 > reads.txt",
    "curl -sSf http://data.test/reference.fa -O",
    "python3 -c 'index = b\"x\" * 8 * 2**30'",
)


def fill(service: Daemon) -> str:
    """Return the id of an environment whose job has failed."""
    client = service.client
    for number in range(40):
        client.destroy_environment(service.create(f"user-{number}", f"thread-{number}"))
    records = client.list_pending_usage().records
    client.mark_usage_settled(usage_ids=[each.id for each in records[:-2]])
    service.stop()
    _spread_over_a_day(service.folder / "data/exec_service.db", [each.id for each in records[:-2]])
    service.start()
    failed = service.create("user-5", "assembly", egress_policy="deny", labels={"job": "1207"})
    for command in _FAILING_JOB:
        client.execute_command(failed, command)
    client.destroy_environment(failed)
    stuck = service.create("user-8", "alignment")
    client.execute_command(stuck, "head -c 30M /dev/zero > aligned.bam")
    with contextlib.suppress(errors.ExecServiceError):
        client.destroy_environment(stuck)
    for user, command in _JOBS.items():
        client.start_command(service.create(user, f"thread-{user[5:]}"), command)
    return failed.environment_id


def _spread_over_a_day(database: Path, usage_ids: list[int]) -> None:
    dice, connection = random.Random(1), apsw.Connection(str(database))
    for each in usage_ids:
        ended = datetime.now(UTC) - timedelta(hours=dice.triangular(0, 23, 5))
        connection.execute(
            "UPDATE exec_pending_usage SET runtime_seconds = ? WHERE id = ?;"
            "UPDATE exec_environments SET finished_at = ? WHERE environment_id ="
            " (SELECT environment_id FROM exec_pending_usage WHERE id = ?)",
            (dice.uniform(300, 1500), each, ended.isoformat(), each),
        )
    connection.close()


def main(target: str = "docs/console.png") -> None:
    with Daemon("podman", _SETTINGS) as service, chromium() as browser:
        failed = fill(service)
        page = browser.new_page(viewport={"width": 1360, "height": 1000})
        page.goto(f"{service.url}/console")
        sign_in(page, service.admin_token)
        await_panels(page)
        # By the next refresh the jobs have taken their memory and disk.
        page.wait_for_timeout(7000)
        page.screenshot(path=target)
        page.goto(f"{service.url}/console#/environments/{failed}")
        await_panels(page)
        page.screenshot(path=target.removesuffix(".png") + "-environment.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
