"""A frozen, kept environment, after the service was restored from a backup alone."""

import pytest

from tests.harness.gateway import tree_of
from tests.harness.restores import back_up, restore

pytestmark = pytest.mark.parametrize("kind", ["sqlite"])


@pytest.fixture(scope="module")
def shared_daemon(podman_daemon):
    return podman_daemon


async def kept_turn(gateway, command="true", **options):
    async with gateway.turn("ada", "t1", keep_seconds=600, **options) as turn:
        await turn.execute(command)
    return turn


async def test_one_that_has_had_a_turn_since_the_backup_is_replaced(running, service, kind):
    async with running() as gateway:
        for content in (b"1\n", b"2\n"):
            backup = back_up(service)
            await gateway.storage.put_file("ada", "f", content, thread_id="t1")
            await kept_turn(gateway)
        restore(service, backup, with_records=False)
        turn = await kept_turn(gateway, "echo 1 > f")
        assert "restored from a backup" in turn.lost_processes.message
        assert await tree_of(gateway.storage) == {"/workspace/f": b"1\n"}


async def test_one_whose_variables_are_gone_is_reported_as_lost(running, service, kind):
    async with running() as gateway:
        await kept_turn(gateway, env={"V": "1"})
        restore(service, back_up(service), with_records=False)
        turn = await kept_turn(gateway, env={"V": "1"})
        assert turn.lost_processes.reason == "lost"
        assert turn.result.problems == [turn.lost_processes.message]
