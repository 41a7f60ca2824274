"""What E2B's SDKs see. `sdk(NAME)` runs the function of that name in driver.py or driver.mjs."""

import base64
import contextlib
import hashlib
import select
import socket
import ssl
from types import SimpleNamespace

import httpx
import pytest

from tests.harness.origins import INDEX_ADDRESS, Handler, Origin
from tests.harness.previews import cause, visitor
from tests.harness.protected_origin import ProtectedOrigin
from tests.harness.waiting import wait_for

BINARY = bytes(range(256)) * 4096
with_interpreter = pytest.mark.parametrize("sdk", ["newest", "javascript"], indirect=True)

WAITING_CELL = """
import os, sys, time
print("first")
while not os.path.exists("/home/user/seen"):
    time.sleep(0.02)
print("second", file=sys.stderr)
6 * 7
"""
RICH_CELL = r"""
from IPython.display import JSON, display
class Report:
    def __repr__(self): return "report"
    def _repr_html_(self): return "<b>report</b>"
    def _repr_png_(self): return b"\x89PNG\r\n\x1a\n"
display(JSON({"rows": [1, 2]}))
Report()
"""


@pytest.fixture
def service(sdk_daemon):
    log_start, client = len(sdk_daemon.log_text()), sdk_daemon.client
    yield sdk_daemon
    for left in client.list_environments(user_id="ada", thread_id="e2b").environments:
        client.destroy_environment(left, persist_outputs=False)
    sdk_daemon.assert_no_traceback(log_start)


@pytest.fixture(params=["newest", "older", "javascript"])
def sdk(request, service, drivers):
    return drivers(request.param)


@pytest.fixture
def browse(certificate):
    """A client for one of E2B's host names, which needs no DNS."""
    trusted = ssl.create_default_context(cafile=certificate)
    return lambda host: visitor(
        SimpleNamespace(origin=f"https://{host}", token=None), verify=trusted
    )


def test_a_command_has_its_status_output_folder_and_variables(sdk):
    assert sdk("commands") == {
        "failed": [3, "é\n", "err\n"],
        "streamed": "é\n",
        "defaults": "/home/user /home/user user\n",
        "options": "/tmp sandbox command\n",
    }


def test_stdin_is_open_only_when_asked_for(sdk):
    assert sdk("stdin") == {"open": "ONE TWO", "default": "0\n"}


def test_a_command_ends_at_its_timeout(sdk):
    assert sdk("timeout") == "Timeout"


def test_a_listed_command_can_be_killed_once(sdk):
    expected = {"listed": ["sleep 600"], "killed": True, "wait": "CommandExit", "again": False}
    assert sdk("kill") == expected


def test_a_command_outlasts_its_connection(sdk):
    assert sdk("reconnect") == {"stdout": "hello Ada\n", "ended": "NotFound"}


def test_a_terminal_takes_input_and_a_new_size(sdk):
    seen = sdk("terminal")
    assert "<Ada 30 100>\r\n" in seen["text"]
    assert seen["status"] == 4


def test_files_arrive_whole_in_every_encoding(sdk):
    assert sdk("transfers") == {
        "paths": ["/home/user/new/é 1.txt", "/tmp/empty"],
        "texts": ["é", ""],
        "hashes": [hashlib.sha256(BINARY).hexdigest()] * 3,
        "same": [True] * 3,
    }


def test_files_are_listed_moved_with_their_metadata_and_removed(sdk):
    assert sdk("folders") == {
        "made": [True, False],
        "info": ["new", 5, "user", {"author": "ada"}],
        "listed": [["/home/user/top/inner", "dir"], ["/home/user/top/inner/new", "file"]],
        "removed": [False, "FileNotFound"],
    }


def test_a_signed_url_serves_one_path_in_one_direction(sdk, service):
    urls, http = sdk("signed_urls"), service.http
    assert all(url.startswith(f"{service.url}/") for url in urls.values())
    assert http.post(urls["upload"], files={"file": BINARY}).status_code == 200
    assert http.get(urls["download"]).content == BINARY
    assert http.post(urls["download"], files={"file": b""}).status_code == 401
    assert http.get(urls["download"].replace("signed.bin", "other.bin")).status_code == 401


def test_a_watcher_reports_the_changes_below_its_folder(sdk):
    seen = sdk("watch")
    kinds = [kind for kind, name in seen if name == "inner/note"]
    assert (kinds[0], set(kinds[1:-1]), kinds[-1]) == ("create", {"write"}, "remove")
    assert all(name.startswith("inner") for _, name in seen)


def test_sandboxes_are_listed_by_metadata_in_pages_and_killed(sdk):
    assert sdk("listing") == {
        "pages": [[2], [0]],
        "metadata": {"team": "a&b é"},
        "killed": [True, False, False],
        "connect": "SandboxNotFound",
        "wrong key": "Authentication",
    }


def test_connecting_resumes_a_paused_sandbox(sdk):
    assert sdk("pause") == {"paused": [True, False, "paused", False], "resumed": "Ada kept\n"}


def test_a_sandbox_pauses_at_its_timeout_and_a_request_resumes_it(sdk):
    assert sdk("auto_pause") == ["kept", "running"]


def test_a_snapshot_serves_as_a_template(sdk):
    expected = {"listed": [True], "notes": ["before", "after"], "deleted": [True, False]}
    assert sdk("snapshot") == expected


def test_each_fork_has_its_own_copy_of_the_files(sdk):
    assert sdk("fork") == ["parent", "child", "parent"]


def test_get_host_leads_to_a_port_for_the_holder_of_the_token(sdk, browse, domain):
    seen = sdk("host", "python3 -m http.server --bind 127.0.0.1 8000", 8000)
    assert seen["host"].endswith(f".{domain}")
    token = {"E2B-Traffic-Access-Token": seen["token"]}
    with browse(seen["host"]) as http:
        wait_for(lambda: cause(http.get("/", headers=token)) == (200, None), "the server")
        assert http.get("/", headers=token).text == "served"
        assert http.get("/").status_code == 403


def test_a_header_is_added_outside_the_sandbox(sdk, service, tmp_path):
    with ProtectedOrigin(service, tmp_path) as origin:
        command, headers = f"curl -fsS {origin.url}", {"Authorization": f"Bearer {origin.token}"}
        seen = sdk("injected_header", command, INDEX_ADDRESS, origin.host, headers)
    assert seen["answer"] == '"welcome"\n'
    assert origin.token not in seen["variables"]


def test_a_sandbox_without_internet_access_reaches_nothing(sdk):
    with Origin(INDEX_ADDRESS) as origin:
        assert sdk("closed_network", f"curl -fsS {origin.url}") == [0, "CommandExit"]
    assert len(origin.seen) == 1


def test_the_home_folder_is_stored_with_one_usage_record(sdk, service):
    [record] = service.usage_of(SimpleNamespace(environment_id=f"env_{sdk('results')}"))
    [artifact] = record.artifacts
    assert (record.user_id, artifact.real_path) == ("ada", "/workspace/answer.txt")
    stored = service.folder / "data/objects" / artifact.object_key
    assert stored.read_text() == "42\n"


@with_interpreter
def test_a_cell_prints_while_it_runs(sdk):
    """The cell ends only after the driver has seen its first line."""
    assert sdk("streamed_cell", WAITING_CELL) == ["first\n", "second\n", "42"]


@with_interpreter
def test_cells_have_rich_results_and_errors(sdk):
    rich, failed, later = sdk("cells", RICH_CELL, "x = 'kept'; 1 / 0", "x")
    shown, value = rich["results"]
    assert shown["json"] == {"rows": [1, 2]}
    png = base64.b64encode(b"\x89PNG\r\n\x1a\n").decode()
    assert value == {"text": "report", "html": "<b>report</b>", "png": png}
    assert failed == {"results": [], "error": ["ZeroDivisionError", "division by zero"]}
    assert later == {"results": [{"text": "kept"}], "error": None}


def test_the_interpreter_leaves_nothing_among_the_results(service, drivers):
    [cell] = drivers("newest")("cells", "import os; len(os.listdir('/home/user'))")
    assert cell["results"] == [{"text": "0"}]


@with_interpreter
def test_each_context_has_its_own_folder_and_variables(sdk):
    assert sdk("contexts") == {
        "cwd": "/tmp",
        "x": ["1", "NameError"],
        "restarted": "NameError",
        "listed": [True, False],
    }


class _Tunnel(Handler):
    """A proxy that stands in for wildcard DNS: every name leads to loopback."""

    def do_CONNECT(self):  # noqa: N802
        self.server.seen.append(self.path)
        self.close_connection, client = True, self.connection
        address = ("127.0.0.1", int(self.path.partition(":")[2]))
        with socket.create_connection(address) as server, contextlib.suppress(ConnectionError):
            self.send_response(200)
            self.end_headers()
            other = {client: server, server: client}
            while data := (ready := select.select(other, [], [])[0][0]).recv(2**16):
                other[ready].sendall(data)


class _Proxy(Origin):
    handler = _Tunnel


def test_the_domain_alone_leads_the_sdk_here(service, drivers, domain, certificate, browse):
    variables = {"E2B_API_URL": "", "E2B_SANDBOX_URL": "", "E2B_DOMAIN": domain}
    sdk = drivers("newest", variables | {"SSL_CERT_FILE": str(certificate)})
    with _Proxy("127.0.0.1") as proxy:
        seen = sdk("by_domain", proxy.url)
    assert seen["seen"] == ["text", "42"]
    labels = ("api", f"49983-{seen['id']}", f"49999-{seen['id']}")
    assert set(proxy.seen) == {f"{label}.{domain}" for label in labels}
    with browse(httpx.URL(seen["download"]).netloc.decode()) as http:
        assert http.get(seen["download"]).text == "text"
