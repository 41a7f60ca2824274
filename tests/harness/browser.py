import contextlib
import shutil

from playwright.sync_api import expect, sync_playwright

# Only previews' names resolve, so that the browser's own services cannot call home.
_RULES = "MAP *.localhost 127.0.0.1, MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
_OPTIONS = ["--disable-gpu", f"--host-resolver-rules={_RULES}"]
expect.set_options(timeout=30_000)
_drivers = []


@contextlib.contextmanager
def playwright():
    """A thread can run only one driver, so browsers that are open together share it."""
    if _drivers:
        yield _drivers[0]
        return
    with sync_playwright() as driver:
        _drivers.append(driver)
        try:
            yield driver
        finally:
            _drivers.clear()


@contextlib.contextmanager
def chromium(*options):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "Chromium is not on PATH"
    with playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=[*_OPTIONS, *options])
        with contextlib.closing(browser):
            yield browser


def sign_in(page, token):
    page.get_by_label("Admin token").fill(token)
    page.get_by_role("button", name="Sign in").click()


def await_panels(page):
    expect(page.locator("section > div:empty")).to_have_count(0)
