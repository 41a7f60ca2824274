import contextlib
import shutil

from playwright.sync_api import expect, sync_playwright

# No name resolves, so that the browser's own services cannot call home.
_OPTIONS = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
expect.set_options(timeout=30_000)


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "Chromium is not on PATH"
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=_OPTIONS)
        with contextlib.closing(browser):
            yield browser


def sign_in(page, token):
    page.get_by_label("Admin token").fill(token)
    page.get_by_role("button", name="Sign in").click()


def await_panels(page):
    expect(page.locator("section > div:empty")).to_have_count(0)
