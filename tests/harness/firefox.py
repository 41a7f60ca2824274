"""The system's Firefox, driven by Playwright over WebDriver BiDi. Use it like `chromium()`:

    with firefox() as browser:
        page = browser.new_page(ignore_https_errors=True)  # For a self-signed certificate.

It may be opened inside a `chromium()` block. It reaches 127.0.0.1, `*.localhost` and `*.test`, all
on loopback. BiDi lacks some of Playwright's features, such as `emulate_media`.
"""

import contextlib
import shutil

from tests.harness.browser import playwright
from tests.harness.waiting import free_port

_OFF = (
    *("app.update.auto", "app.normandy.enabled", "extensions.update.enabled"),
    *("datareporting.healthreport.uploadEnabled", "datareporting.policy.dataSubmissionEnabled"),
    *("toolkit.telemetry.enabled", "browser.safebrowsing.malware.enabled"),
    *("network.captive-portal-service.enabled", "network.connectivity-service.enabled"),
    *("network.proxy.failover_direct", "network.proxy.allow_bypass"),
)


@contextlib.contextmanager
def firefox():
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    assert program, "Firefox is not on PATH"
    # No name is looked up, and any other host goes to a proxy that refuses connections.
    preferences = dict.fromkeys(_OFF, False) | {
        "network.dns.forceResolve": "127.0.0.1",
        "network.dns.native_https_query": False,
        "network.trr.mode": 5,
        "network.proxy.type": 1,
        "network.proxy.socks": "127.0.0.1",
        "network.proxy.socks_port": free_port(),
        "network.proxy.no_proxies_on": ".test",
    }
    with playwright() as driver:
        browser = driver.firefox.launch(
            channel="moz-firefox", executable_path=program, firefox_user_prefs=preferences
        )
        with contextlib.closing(browser):
            yield browser
