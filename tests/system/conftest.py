"""The real daemon's behaviour that is the same on every runtime."""

import pytest

from tests.harness.console import browser, open_console, page  # noqa: F401
from tests.harness.daemon import Daemon
from tests.harness.forks import preload

# Each daemon would spend over a second on this at its first MCP call.
preload("mcp.server.streamable_http_manager")

SHORT_TIMEOUTS = {
    "cleanup.interval_seconds": 1,
    "object_storage.max_upload_attempts": 1,
}


@pytest.fixture(scope="module")
def shared_daemon():
    with Daemon(settings=SHORT_TIMEOUTS) as daemon:
        yield daemon


@pytest.fixture
def service(shared_daemon):
    log_start = len(shared_daemon.log_text())
    yield shared_daemon
    client = shared_daemon.client
    for left in client.list_environments(user_id="ada", thread_id="t1").environments:
        client.destroy_environment(left, persist_outputs=False)
    shared_daemon.assert_no_traceback(log_start)
