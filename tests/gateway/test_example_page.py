"""The example Gateway's page, on MinIO and PostgreSQL. Each test has a thread of its own.

With SCREENSHOTS set to a folder, each state that `look` checks is saved there.
"""

import contextlib
import os
import re
import secrets
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import pytest
from playwright.sync_api import expect

from gateway_client import routes
from gateway_client.billing import Billing, Pricing
from gateway_client.database.engine import Database
from tests.harness.browser import chromium
from tests.harness.daemon import Daemon
from tests.harness.example import FOLDER, Example
from tests.harness.firefox import firefox
from tests.harness.waiting import wait_for

UNTIL_GO = "until [ -e /tmp/go ]; do sleep .02; done"
SCRIPT = "<script>try { parent.document.title = 'taken' } catch {}</script>"
SVG = (
    "<svg xmlns='http://www.w3.org/2000/svg' width='120' height='60'>"
    f"<rect width='120' height='60' fill='teal'/>{SCRIPT}</svg>"
)


@pytest.fixture(scope="module")
def daemon(minio):
    limits = {"object_storage.max_artifact_object_bytes": "1Mi"}
    with Daemon("process", minio.settings() | limits) as started:
        yield started
        started.assert_no_traceback()


@pytest.fixture(scope="module")
def example_database(postgres):
    yield (url := postgres.new_database())
    postgres.drop_database(url)


@pytest.fixture(scope="module")
def example(daemon, minio, example_database, tmp_path_factory):
    variables = os.environ | minio.variables() | daemon.client_variables
    variables |= {
        "GATEWAY_DATABASE_URL": example_database,
        "GATEWAY_DATA_DIR": str(tmp_path_factory.mktemp("example")),
        "STORAGE_MAX_FILE_SIZE_BYTES": "1000000",
    }
    with Example(variables) as started:
        yield started


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def user(browser, example, daemon):
    with visit(browser, example, daemon) as visitor:
        yield visitor


@contextlib.contextmanager
def visit(browser, example, daemon):
    with contextlib.closing(browser.new_page()) as page:
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: dialog.accept())
        visitor = User(page, example, daemon)
        page.goto(f"{example.url}#thread={visitor.thread}")
        expect(visitor.balance).to_contain_text("Plan pro")
        yield visitor
        # A preview sets a cookie for tabs and one for frames. Firefox reports the unused one.
        faults = [each for each in faults if "“exec-preview” has been rejected" not in str(each)]
        assert (faults, page.title()) == ([], "Example Gateway")


class User:
    def __init__(self, page, example, daemon):
        self.page, self.example, self.daemon = page, example, daemon
        self.thread = f"t-{secrets.token_hex(3)}"
        self.balance, self.files = page.locator("#balance"), page.locator("#files")
        self.cards = page.get_by_role("article")
        self.card = self.cards.first
        self.status = self.card.get_by_role("status")
        self.stdout = self.card.get_by_role("region", name="Output")
        self.stderr = self.card.get_by_role("region", name="Errors")

    def click(self, name, within=None):
        (within or self.page).get_by_role("button", name=name, exact=True).click()

    def fill(self, label, text):
        self.page.get_by_label(label, exact=True).fill(text)

    def begin(self, name, within=None):
        """Click a button that adds a turn."""
        before = self.cards.count()
        self.click(name, within)
        expect(self.cards).to_have_count(before + 1)

    def run(self, command, status="Exit status 0.", timeout=None):
        self.fill("Command", command)
        self.begin("Run")
        expect(self.status).to_contain_text(status, timeout=timeout)

    def upload(self, contents):
        self.page.get_by_label("Upload files").set_input_files(
            [{"name": k, "mimeType": "text/plain", "buffer": v} for k, v in contents.items()]
        )
        expect(self.page.locator("#uploads")).to_contain_text(f"of {len(contents)} file")

    def expect_files(self, *names):
        expect(self.files.get_by_role("button", name="View ")).to_have_text([*names])

    def expect_error(self, text):
        expect(self.page.get_by_role("alert").filter(has_text=text)).to_be_visible()

    def environment_id(self):
        listed = self.daemon.client.list_all_environments(state="RUNNING").environments
        [found] = [each for each in listed if each.thread_id == self.thread]
        return found.environment_id

    def release(self):
        self.daemon.make_file(self.environment_id(), "/tmp/go")

    def look(self, state):
        """Nothing is wider than the window, on a phone or a desktop."""
        for width in (360, 1280):
            self.page.set_viewport_size({"width": width, "height": 720})
            self.page.wait_for_function("document.documentElement.scrollWidth <= innerWidth")
            if folder := os.environ.get("SCREENSHOTS"):
                self.page.screenshot(path=f"{folder}/{state}-{width}.png", full_page=True)


def test_long_output_is_cut_wrapped_and_kept_apart_from_errors(user):
    user.run(f'seq 1 400000; echo FINAL_RESULT; printf "%05000d" 0 >&2; echo "{SCRIPT}" >&2')
    head, cut, tail = re.split(
        r"\n\[... ([\d,]+) characters cut ...]\n", user.stdout.text_content()
    )
    whole = "".join(f"{number}\n" for number in range(1, 400_001)) + "FINAL_RESULT\n"
    assert (head, tail) == (whole[: len(head)], whole[len(head) + int(cut.replace(",", "")) :])
    expect(user.card).to_contain_text(f"{cut} characters cut from the middle")
    expect(user.stderr).to_have_text("0" * 5000 + SCRIPT)
    assert user.stderr.evaluate("each => each.scrollWidth <= each.clientWidth")
    assert user.stdout.evaluate("e => e.scrollTop + e.clientHeight >= e.scrollHeight - 1")
    assert user.page.evaluate("document.body.scrollHeight") < 2000
    user.look("cut")


def test_colours_and_progress_bars_read_as_in_a_terminal(user):
    user.run(r"printf '\033[31mred\033[0m\r\n10%%\r100%%\n'")
    assert user.stdout.text_content() == "red\n100%\n"


def test_a_turn_says_why_it_was_ended(user):
    user.run("sleep 600", "Running")
    user.click("Stop")
    expect(user.status).to_contain_text("You stopped it. Exit status 143.")

    user.run("sleep 600", "Running")
    user.daemon.client.admin(routes.DESTROY, environment_id=user.environment_id())
    expect(user.status).to_contain_text("An operator stopped its sandbox.")

    user.fill("Time limit in seconds", "1")
    user.run("sleep 600", "It was ended at its time limit of 1 s. Exit status 124.")
    user.look("ended")


def main_path(user):
    user.upload({"数据.txt": b"b\na\n"})
    user.run(f"echo early; echo warning >&2; {UNTIL_GO}; sort *.txt | tee sorted", "Running")
    expect(user.stdout).to_have_text("early")
    user.page.reload()
    expect(user.page.locator("#run-state")).to_contain_text("A turn is running")
    expect(user.page.locator("#threads")).to_contain_text(f"{user.thread} (running)")
    expect(user.stderr).to_have_text("warning")
    user.click("Run")
    user.expect_error("A turn is running in this thread.")
    user.look(f"running-{user.page.context.browser.browser_type.name}")
    user.release()
    expect(user.status).to_have_text("Exit status 0. Billed 1 min.")
    expect(user.stdout).to_have_text("early a b")
    user.expect_files("sorted", "数据.txt")
    user.click("View /workspace/sorted")
    expect(user.page.locator("#viewer pre")).to_have_text("a b")

    user.begin("Roll back to before this turn")
    expect(user.status).to_contain_text("The files are rolled back.")
    user.expect_files("数据.txt")


def test_a_turn_streams_outlives_the_page_and_is_rolled_back(user):
    main_path(user)
    user.begin("Roll back to before this turn", user.card)
    user.expect_files("sorted", "数据.txt")


def test_a_thread_keeps_its_latest_turns_and_only_their_snapshots(example, daemon):
    turns = [
        example.http.post("/threads/long/turns", json={"command": "true", "snapshot": True}).json()
        for _ in range(11)
    ][:0:-1]
    listed = example.http.get("/threads/long/turns").json()["turn_ids"]
    snapshots = daemon.client.list_snapshots(user_id="demo").snapshots
    assert listed == [each["turn_id"] for each in turns]
    assert [each.snapshot_id for each in snapshots if each.thread_id == "long"] == [
        each["snapshot_id"] for each in turns
    ]


def test_the_main_path_works_in_firefox(example, daemon):
    with firefox() as browser, visit(browser, example, daemon) as user:
        main_path(user)
        show_preview(user)


def test_a_fork_has_all_of_the_thread_s_files_and_then_its_own(user):
    user.run("echo one > a; chmod +x a; ln -s a link; mkdir .git; echo ref > .git/HEAD")
    user.fill("Name of the fork", user.thread)
    user.click("Fork")
    user.expect_error("There is already a thread named")
    user.fill("Name of the fork", copy := f"{user.thread} <b>副本?#%")
    user.click("Fork")
    expect(user.status).to_contain_text("The files are copied.")
    expect(user.page.get_by_label("Thread", exact=True)).to_have_value(copy)
    user.run("test -x a && cat link .git/HEAD && mv a b")
    expect(user.stdout).to_have_text("one ref")
    user.expect_files("b")
    user.look("fork")

    user.click("Delete this thread")
    expect(user.page.get_by_role("link", name=copy)).to_have_count(0)
    user.page.get_by_role("link", name=user.thread).click()
    user.expect_files("a")


def show_preview(user):
    user.run(f'echo "<h1>Served</h1>{SCRIPT}" > index.html; python3 -m http.server 8000', "Running")
    expect(user.stdout).to_contain_text("Serving HTTP")
    user.click("Preview")
    expect(user.card.frame_locator("iframe").get_by_role("heading")).to_have_text("Served")
    user.look(f"preview-{user.page.context.browser.browser_type.name}")
    user.click("Stop")
    expect(user.status).to_contain_text("You stopped it.")
    expect(user.card.locator("iframe")).to_have_count(0)


def test_plots_and_previews_are_shown_and_run_no_script_on_the_page(user):
    show_preview(user)
    user.page.get_by_label("Language").select_option("python")
    user.run(
        f'svg = "{SVG}"\n'
        "open('plot.svg', 'w').write(svg)\n"
        "display(type('Plot', (), {'_repr_svg_': lambda _: svg})())\n"
        f"display(type('Table', (), {{'_repr_html_': lambda _: \"<h1>Table</h1>{SCRIPT}\"}})())\n"
        "6 * 7"
    )
    expect(user.stdout).to_have_text("42")
    expect(user.card.frame_locator("iframe").get_by_role("heading")).to_have_text("Table")
    fetch = "url => fetch(url, {mode: 'no-cors'}).then(() => 'loaded', () => 'refused')"
    heading = user.card.frame_locator("iframe").get_by_role("heading")
    assert heading.evaluate(f"(_, url) => ({fetch})(url)", user.page.url) == "refused"
    user.click("View /workspace/plot.svg")
    expect(images := user.page.locator("img")).to_have_count(3)
    for image in images.all():
        expect(image).to_have_js_property("naturalWidth", 120)
    user.look("plots")
    headers = user.example.http.get(images.last.get_attribute("src")).headers
    assert headers["content-disposition"].startswith("attachment")
    assert headers["content-security-policy"] == "sandbox"

    user.run(f"import os; os.system('touch /tmp/begun; {UNTIL_GO}')", "Running")
    wait_for(lambda: user.daemon.has_file(user.environment_id(), "/tmp/begun"), "the cell")
    user.click("Stop", user.card)
    expect(user.status).to_contain_text("You stopped it.")


def test_every_file_is_listed_with_the_global_ones(user):
    user.run("touch $(seq -w 1001); echo shared > /__global__/notes", timeout=120_000)
    expect(user.page.locator("#global-files")).to_contain_text("notes")
    for shown in ("500", "1,000"):
        expect(user.files).to_contain_text(f"The first {shown} files.")
        user.files.get_by_text("Show more").click()
    expect(user.files).to_contain_text("1,001 files.")
    expect(user.files.locator("li > :first-child")).to_have_text(
        [f"{n:04}" for n in range(1, 1002)]
    )
    user.look("files")
    user.page.get_by_label("Delete /__global__/notes").click()
    expect(user.page.locator("#global-files")).to_have_text("0 files.")


def test_an_upload_reports_each_file_and_goes_on_after_a_refusal(user):
    assert user.example.http.put(f"/threads/{user.thread}/files/d/inner", content=b"").is_success
    user.upload({name: b"x" * (1_000_001 if name == "e" else 1) for name in "abcdefg"})
    expect(user.page.locator("#uploads li")).to_have_text(
        [
            *(f"{name}: stored." for name in "abc"),
            re.compile(r"d: not stored\. .*folder"),
            "e: not stored. It is larger than the limit of 1,000,000 bytes.",
            *(f"{name}: stored." for name in "fg"),
        ]
    )
    user.expect_files("a", "b", "c", "d/inner", "f", "g")
    user.look("uploads")


@pytest.mark.parametrize(
    ("choice", "stored"),
    [("Store only these paths", ["a"]), ("Store what fits", ["a", "b"]), ("Discard them", [])],
)
def test_results_past_a_limit_can_be_finished_in_each_way(user, choice, stored):
    user.run("touch a b; head -c 2M /dev/zero > large")
    expect(user.card).to_contain_text("The workspace is kept until you choose what to store.")
    user.page.reload()
    user.click("Store only these paths")
    user.expect_error("Name at least one path")
    user.fill("Paths to store, one on each line", "a")
    user.look("kept")
    expect(user.cards).to_have_count(1)
    user.begin(choice)
    done = "Done, with warnings." if choice == "Store what fits" else "Done."
    expect(user.status).to_have_text(f"{done} Billed 1 min.")
    expect(user.page.locator("#kept")).to_be_empty()
    user.expect_files(*stored)


def test_a_live_thread_shows_its_files_as_they_are_written(user):
    user.click("Make it live")
    expect(user.files).to_contain_text("This thread is live.")
    user.run(f"mkdir logs; echo early > logs/log; {UNTIL_GO}; echo late >> logs/log", "Running")
    user.click("/workspace/logs")
    user.click("View /workspace/logs/log")
    expect(viewer := user.page.locator("#viewer pre")).to_have_text("early")
    user.look("live")
    user.release()
    expect(viewer).to_have_text("early late")
    expect(user.status).to_contain_text("Exit status 0.")


def test_another_thread_takes_the_first_click_and_shows_nothing_of_this_one(user):
    user.run("echo secret | tee mine")
    user.click("View /workspace/mine")
    user.fill("Command", "echo other")
    user.page.get_by_label("Thread", exact=True).press_sequentially("2")
    expect(user.page.locator("main")).not_to_contain_text(re.compile("secret|mine"))
    user.click("Run")
    expect(user.stdout).to_have_text("other")
    expect(user.status).to_contain_text("Exit status 0.")
    expect(user.cards).to_have_count(1)
    expect(user.files).to_have_text("0 files.")


def test_the_keyboard_reaches_a_turn_and_leaves_the_terminal(user):
    def tab_to(target):
        for _ in range(30):
            user.page.keyboard.press("Tab")
            if target.evaluate("each => each === document.activeElement"):
                return
        pytest.fail(f"Tab does not reach {target}")

    keyboard, state = user.page.keyboard, user.page.locator("#terminal-state")
    tab_to(user.page.get_by_label("Command"))
    keyboard.press("Control+A")
    keyboard.type("sleep 600")
    keyboard.press("Control+Enter")
    expect(user.status).to_have_text("Running…")
    tab_to(user.card.get_by_role("button", name="Stop"))
    keyboard.press("Enter")
    expect(user.status).to_contain_text("You stopped it.")
    expect(user.card).to_be_focused()

    user.page.get_by_role("button", name="Open a terminal").press("Enter")
    expect(state).to_have_text("Connected.")
    keyboard.press("Shift+Tab")
    expect(user.page.locator("#terminal textarea")).not_to_be_focused()
    user.look("terminal")
    tab_to(user.page.locator("#terminal textarea"))
    keyboard.type("touch note; exit 4\n")
    expect(state).to_have_text("Exit status 4, 1 min.")
    user.expect_files("note")


def test_bad_input_is_explained_in_plain_words(user):
    for label, text, button, message in [
        ("Time limit in seconds", "soon", "Run", "The time limit is a whole number"),
        ("Command", " \n", "Run", "Type a command to run"),
        ("Amount", "-1", "Add cash", "Enter an amount from 0.01"),
        ("Name of the fork", "a/b", "Fork", "A thread's name has 1 to 60"),
    ]:
        user.fill(label, text)
        user.click(button)
        user.expect_error(message)
    user.look("bad-input")
    for name, message in [("", "Type a"), ("a/b", "slash"), ("x" * 61, "1 to 60"), ("..", "dot")]:
        user.fill("Thread", name)
        expect(user.page.locator("#thread-error")).to_contain_text(message)
        user.click("Run")
        expect(user.page.locator("#run").get_by_role("alert")).to_contain_text(message)


def test_cash_pays_once_the_free_minutes_have_run_out(user, example_database):
    def add_minutes(minutes):
        note = {"actor": "test", "reason": "test", "idempotency_key": secrets.token_hex(8)}
        with contextlib.closing(Database(example_database)) as database:
            billing = Billing(database, Pricing.load(FOLDER / "pricing.json"))
            # Playwright has this thread's event loop.
            with ThreadPoolExecutor() as pool:
                adjust = partial(billing.adjust, "demo", minutes=minutes, **note)
                pool.submit(anyio.run, adjust).result()

    free = user.example.http.get("/balance").json()["compute_minutes_remaining"]
    add_minutes(1 - free)
    try:
        user.page.get_by_label("Take a snapshot first").uncheck()
        user.run("exit 3", "Exit status 3. Billed 1 min.")
        user.run("true", "no free minutes are left, and one more costs 0.05")
        expect(user.balance).to_contain_text("0 free minutes, and 0.00 CNY")
        user.click("Add cash")
        expect(user.balance).to_contain_text("1.00 CNY")
        user.run("true", "Billed 1 min, for 0.05 CNY in cash.")
        expect(user.balance).to_have_text("Plan pro: 0 free minutes, and 0.95 CNY in cash.")
        user.look("cash")
    finally:
        add_minutes(free)


def test_a_stopped_gateway_is_named_and_its_turn_keeps_its_output_and_files(user):
    user.run("echo begun | tee result; sleep 600", "Running")
    expect(user.stdout).to_have_text("begun")
    user.example.stop()
    try:
        user.click("Run")
        expect(user.page.locator("#run")).to_contain_text("The Gateway does not answer.")
        expect(user.page.locator("#offline")).to_contain_text("This page keeps trying.")
        user.look("offline")
    finally:
        user.example.start()
    expect(user.status).to_contain_text("The Gateway was stopped during this turn")
    expect(user.page.get_by_role("alert")).to_have_count(0)
    expect(user.stdout).to_have_text("begun")
    user.expect_files("result")
