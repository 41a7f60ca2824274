import socket

import pytest

from gateway_client import SyncComputeClient, errors, routes


@pytest.fixture
def client():
    """The kernel takes its connections and its requests, and nobody answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with SyncComputeClient(url, "secret", "token", retry_seconds=0) as client:
            yield client


@pytest.mark.timeout(4)
def test_a_probe_that_gets_no_answer_says_no(client, monkeypatch):
    monkeypatch.setattr("gateway_client.client.transport.session.CONNECT_SECONDS", 0.05)
    assert (client.check_ready(), client.check_health()) == (False, False)


@pytest.mark.timeout(4)
def test_a_call_that_gets_no_answer_in_its_time_is_an_outage(client, monkeypatch):
    monkeypatch.setattr("gateway_client.client.calls.admin.TRANSFER_SECONDS", 0.05)
    with pytest.raises(errors.ComputeUnavailable, match="timed out"):
        client.admin(routes.STATS)
