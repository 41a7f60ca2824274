"""Fixtures and steps for tests of the console. They need a `service` and a `console_url`."""

import contextlib

import pytest

from gateway_client import errors, routes
from tests.harness.browser import await_panels, chromium, sign_in

MARKUP = "<img src=x onerror=alert(1)>&amp;\"'"
CAPACITY = 4
SETTINGS = {
    "warm_pools.warm_pool_reserved_capacity_ratio": 0.5,
    "object_storage.max_artifact_object_bytes": "1Ki",
    "object_storage.max_upload_attempts": 1,
    "cleanup.interval_seconds": 0.2,
}


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser, service, console_url):
    """No test may cause a script error, a breach of the page's policy or a foreign request."""
    faults, client, base = [], service.client, console_url.removesuffix("console")
    options = {"viewport": {"width": 1280, "height": 900}, "ignore_https_errors": True}
    with contextlib.closing(browser.new_page(**options)) as page:
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.on("console", lambda said: "Content Security" in said.text and faults.append(said))
        page.on("request", lambda sent: sent.url.startswith(base) or faults.append(sent))
        yield page
    for left in client.admin(routes.ENVIRONMENTS, live=True).environments:
        client.admin(routes.DESTROY, environment_id=left.environment_id, skip_upload=True)
    client.mark_usage_settled(usage_ids=[each.id for each in client.list_pending_usage().records])
    assert faults == []


@pytest.fixture
def open_console(page, service, console_url):
    def open_it(fragment=""):
        page.goto(console_url + fragment)
        sign_in(page, service.admin_token)
        await_panels(page)

    return open_it


def press(where, name):
    where.get_by_role("button", name=name).click()


def row_of(page, panel, env):
    return page.locator(f"#{panel} tr", has_text=env.environment_id)


def make_stuck(service, **options):
    env = service.create(**options)
    service.client.write_file(env, f"/workspace/{MARKUP}", "x" * 2000)
    service.client.write_file(env, "/workspace/small", "kept")
    with pytest.raises(errors.ExecServiceError):
        service.client.destroy_environment(env)
    return env


def assert_fits_any_width(page):
    for width in (1600, 1300, 1101, 920, 360):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
