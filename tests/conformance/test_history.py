"""What an environment's history says of its commands, on every backend."""

import pytest

from gateway_client import errors


def endings(history):
    return [(each.kind, each.status, each.exit_code) for each in history.commands]


def test_every_kind_of_command_is_listed_with_its_end(service, client):
    env = service.create()
    client.execute_command(env, "echo out; echo why >&2; exit 3")
    client.execute_command(env, "sleep 60", timeout_seconds=0.2)
    client.execute_in_session(env, "false")
    client.wait_command(env, client.start_command(env, "echo late >&2; exit 7").command_id)
    client.cancel_command(env, client.start_command(env, "sleep 600").command_id)
    client.start_command(env, "sleep 600")
    with pytest.raises(errors.FileNotFound):
        client.execute_command(env, "true", cwd="/workspace/absent")
    assert endings(client.get_environment_history(env))[-2] == ("background", "running", None)
    client.destroy_environment(env)
    history = client.get_environment_history(env)
    assert endings(history) == [
        ("command", "exited", 3),
        ("command", "timeout", 124),
        ("shell", "exited", 1),
        ("background", "exited", 7),
        ("background", "cancelled", 143),
        ("background", "stopped", 143),
        ("command", "error", None),
    ]
    assert [each.stderr_head for each in history.commands if each.stderr_head] == [
        "why\n",
        "late\n",
    ]
    assert history.commands[1].seconds >= 0.2
    assert "absent" in history.commands[-1].error
    assert [each.state for each in history.states][1:] == ["RUNNING", "STOPPING", "STOPPED"]
    assert (history.bill.billed_minutes, history.bill.settled_at) == (1, None)
    assert history.files.results == "stored"
