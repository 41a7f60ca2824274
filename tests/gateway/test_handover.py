"""Files that pass from one kind of turn to the next, or fail to."""

import pytest

from gateway_client import routes


@pytest.fixture
def kind():
    return "sqlite"


async def test_a_turn_begins_with_the_edits_that_a_degraded_one_could_not_store(
    running, store_relay
):
    async with running() as gateway:
        store_relay.refuse_requests_with = b"PUT"
        async with gateway.degraded_turn("ada", "t1") as workspace:
            (workspace.path / "workspace/notes.md").write_text("kept")
        assert workspace.failed
        store_relay.refuse_requests_with = None
        async with gateway.turn("ada", "t1") as turn:
            assert [each.mount_path for each in turn.inputs] == ["/workspace/notes.md"]
        assert not workspace.path.exists()


async def test_the_user_hears_of_results_that_an_operator_gave_up(running, service):
    async with running() as gateway:
        async with gateway.turn("ada", "t1") as turn:
            await turn.execute("touch f")
            environment_id = turn.sandbox.made.environment_id
            service.client.admin(routes.DESTROY, environment_id=environment_id, skip_upload=True)
        [problem] = turn.result.problems
        assert ("lost" in problem, turn.result.files) == (True, [])
        assert turn.result.charge.compute_minutes == 1
