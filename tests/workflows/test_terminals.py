"""Terminals in Chromium through the example Gateway, and in other images."""

import re
import signal
import sys

import pytest
from playwright.sync_api import expect

from tests.harness import images
from tests.harness.browser import chromium
from tests.harness.daemon import Daemon
from tests.harness.example import serve_example
from tests.harness.installs import CHECKOUT
from tests.harness.terminals import Remote, check_job_control, shell_variables
from tests.harness.waiting import wait_for


@pytest.fixture(scope="module")
def podman():
    with Daemon("podman") as daemon:
        yield daemon
        daemon.assert_no_traceback()


@pytest.fixture
def example(podman, tmp_path):
    variables = shell_variables(podman) | {
        "GATEWAY_DATA_DIR": str(tmp_path),
        "GATEWAY_PRICING_FILE": str(CHECKOUT / "examples/gateway/pricing.json"),
    }
    with serve_example([sys.executable, CHECKOUT / "examples/gateway/app.py"], variables) as http:
        yield http


def test_the_example_s_terminal_reconnects_and_is_billed_as_a_turn(podman, example, tmp_path):
    def enter(line, then):
        page.keyboard.type(f"{line}\n")
        expect(screen).to_contain_text(then)

    def minutes_left():
        return example.get("/balance").json()["compute_minutes_remaining"]

    def names():
        return [
            each["logical_path"] for each in example.get("/threads/first/files").json()["files"]
        ]

    with chromium() as browser:
        page, faults = browser.new_page(viewport={"width": 900, "height": 1000}), []
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(str(example.base_url))
        screen, state = page.locator(".xterm-rows"), page.locator("#terminal-state")
        page.get_by_role("button", name="Open a terminal").click()
        expect(state).to_have_text("Connected.")
        enter("seq 300000; echo end-$((6*7))", "end-42")
        enter("vim note", "~")
        page.keyboard.type("ibefore ")
        expect(screen).to_contain_text("before")
        podman.stop(signal.SIGKILL)
        expect(state).to_have_text("Connecting…")
        page.keyboard.type("during ")
        podman.start()
        enter("after", "before during after")
        page.keyboard.press("Escape")
        enter(":wq", "end-42")
        enter("echo back-$((6*7))", "back-42")

        page.set_viewport_size({"width": 600, "height": 1000})
        page.wait_for_function("document.querySelector('.xterm-screen').clientWidth < 600")
        enter("echo narrow-$(($(stty size | cut -d' ' -f2) < 70))", "narrow-1")
        page.set_viewport_size({"width": 900, "height": 1000})
        enter("top", "COMMAND")
        page.screenshot(path=tmp_path / "terminal.png", full_page=True)
        page.keyboard.press("Control+C")
        # top would take as its own commands whatever is typed before it has ended.
        expect(screen).to_contain_text(re.compile(r"COMMAND.*\$\s*$", re.DOTALL))
        enter("clear; cat note", "before during after")
        page.keyboard.type("exit 4\n")
        expect(state).to_have_text("Exit status 4, 1 min.")
        assert (names(), minutes_left()) == (["/workspace/note"], 299)

        page.get_by_role("button", name="Open a terminal").click()
        enter("cp note copy; echo copied-$?", "copied-0")
        page.close()
        wait_for(lambda: "/workspace/copy" in names() and minutes_left() == 298, "the turn's end")
        assert faults == []
    assert podman.client.list_environments(user_id="demo", thread_id="first").environments == []


def test_busybox_has_job_control(podman):
    podman.client.add_image("busybox", reference=images.busybox())
    with Remote(podman.client, podman.create(image_ref="busybox")) as user:
        check_job_control(user)


@pytest.mark.root
def test_in_a_root_image_the_terminal_belongs_to_its_user(podman):
    podman.client.add_image("root", reference=images.debian(), root=True)
    client, env = podman.client, podman.create(image_ref="root")
    with Remote(client, env, user="dev") as user:
        assert "dev\r\ndev\r\n" in user.run("whoami; stat -c %U $(tty) > $(tty)")
        check_job_control(user)
        assert "root\r\n" in user.run("sudo whoami")
        user.start_job()
        user.connection.send_signal("SIGKILL")
        user.expect("Killed")
        assert client.close_terminal(env, user.terminal_id).exit_code == 143
