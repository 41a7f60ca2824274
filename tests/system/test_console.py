"""The console, in headless Chromium, on a real daemon."""

import re
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from gateway_client import State, errors, routes
from supervisor.environments.cleanup import Cleaner
from tests.harness.browser import sign_in
from tests.harness.console import (
    CAPACITY,
    MARKUP,
    SETTINGS,
    assert_fits_any_width,
    make_stuck,
    press,
    row_of,
)
from tests.harness.daemon import Daemon
from tests.harness.firefox import firefox
from tests.harness.waiting import wait_for


def fail_cleanup_twice():
    stop_idle, failures = Cleaner.stop_idle, [KeyError(), KeyError()]

    def failing(*arguments):
        if failures:
            raise failures.pop()
        return stop_idle(*arguments)

    Cleaner.stop_idle = failing


@pytest.fixture(scope="module")
def shared_daemon():
    daemon = Daemon(settings=SETTINGS | {"local.max_global_envs": CAPACITY})
    daemon.prepare = fail_cleanup_twice
    with daemon:
        wait_for(lambda: daemon.client.admin(routes.STATS).restarts["cleanup"] == 2, "restarts")
        yield daemon


@pytest.fixture
def console_url(service):
    return f"{service.url}/console"


def test_nothing_is_shown_without_the_token_and_signing_out_forgets_it(page, service, console_url):
    service.create(user_id="secret-user")
    page.goto(f"{console_url}/")
    sign_in(page, "not the token, 温度")
    expect(page.get_by_role("alert")).to_have_text("The service does not take that token.")
    assert "secret-user" not in page.content()
    sign_in(page, f" {service.admin_token} ")
    expect(page.locator("#environments")).to_contain_text("secret-user")
    page.reload()
    expect(page.locator("#environments")).to_contain_text("secret-user")
    with page.expect_navigation():
        press(page, "Sign out")
    expect(page.get_by_label("Admin token")).to_be_visible()
    assert "secret-user" not in page.content()
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0
    assert service.http.get("/console/..%2F__init__.py").status_code == 404


def test_an_idle_service_shows_every_panel_and_the_restarts(page, service, open_console):
    open_console()
    for panel, text in {
        "readiness": "New environments are accepted.",
        "stuck": "None.",
        "environments": "No environment is live.",
        "backends": re.compile("GiB free.*healthy"),
        "pools": re.compile("the host's own programs.*1 of 1"),
        "unsettled": "Nothing waits",
    }.items():
        expect(page.locator(f"#{panel}")).to_contain_text(text)
    tree = page.locator("#supervision")
    expect(tree.locator("[data-key=cleanup]")).to_have_text("cleanuprestarts: 2KeyError")
    expect(tree.locator("[data-key=http]")).to_have_text("httprestarts: 0")
    expect(tree.locator("[data-key=environments] li")).to_contain_text("environment × 1")


def test_users_text_stays_text_on_a_screen_of_any_width(page, service, open_console):
    names = {"user_id": MARKUP, "thread_id": "w" * 128}
    service.client.destroy_environment(service.create(**names))
    env = make_stuck(service, **names)
    service.client.start_command(service.create(**names), f"sleep 600 # {'w' * 200}")
    with pytest.raises(errors.NotFound):
        service.client.admin(routes.DRAIN_BACKEND, backend_id=MARKUP)
    open_console()
    for panel in ("stuck", "environments", "unsettled", "audit"):
        expect(page.locator(f"#{panel}")).to_contain_text(MARKUP)
    assert_fits_any_width(page)
    press(row_of(page, "stuck", env), "Force-destroy")
    expect(page.get_by_role("dialog")).to_contain_text(f"/workspace/{MARKUP} is past")
    assert page.locator("img").count() == 0


def test_environments_are_measured_filtered_and_paged(page, service, open_console):
    for _ in range(16):
        service.client.destroy_environment(service.create("many"), persist_outputs=False)
    env, other = service.create("a&b=c"), service.create()
    service.client.execute_command(env, "head -c 50M /dev/zero > /tmp/f")
    open_console()
    panel = page.locator("#environments")
    expect(panel.locator("tbody tr")).to_have_count(2)
    expect(row_of(page, "environments", env)).to_contain_text(
        re.compile(r"50(\.\d)? MiB of 10 GiB")
    )
    panel.get_by_label("Search").fill("a&b=c")
    expect(row_of(page, "environments", other)).to_have_count(0)
    expect(row_of(page, "environments", env)).to_have_count(1)
    panel.get_by_label("Search").fill("man")
    expect(panel).to_contain_text("None matches.")
    panel.get_by_label("Search").fill("many")
    expect(panel.locator("tbody tr")).to_have_count(15)
    press(panel, "Next")
    expect(panel.locator("tbody tr")).to_have_count(1)
    press(panel, "Previous")
    expect(panel.locator("tbody tr")).to_have_count(15)
    expect(page.locator("#unsettled")).to_contain_text("Waiting for the Gateway: 16,")


def test_the_chart_has_each_run_in_its_hour_and_its_day(page, service, open_console):
    service.client.destroy_environment(service.create())
    open_console()
    panel = page.locator("#usage")
    panel.get_by_label("Measure").select_option("runs")
    for group_by, count, form, label in (
        ("day", 30, "%Y-%m-%d", "%m-%d"),
        ("hour", 24, "%Y-%m-%dT%H", "%H:00"),
    ):
        panel.get_by_label("Range").select_option(group_by)
        expect(panel.locator("rect")).to_have_count(count)
        groups = service.client.admin(routes.USAGE_SUMMARY, group_by=group_by).groups
        drawn = panel.locator("rect:not([height='0'])").all_text_contents()
        times = [datetime.strptime(each.key, form).replace(tzinfo=UTC) for each in groups]
        assert drawn == [f"{t:{label}}: {g.runs}" for t, g in zip(times, groups, strict=True)] != []


def test_maintenance_drains_and_refills_reach_the_service(page, service, open_console):
    open_console()
    readiness, backends, pools = map(page.locator, ("#readiness", "#backends", "#pools"))
    press(readiness, "Start maintenance")
    press(page.get_by_role("dialog"), "Start maintenance")
    expect(readiness).to_contain_text("Not readyMaintenance is on.")
    press(readiness, "End maintenance")
    press(backends, "Drain")
    press(page.get_by_role("dialog"), "Drain")
    expect(readiness).to_contain_text("Every backend is drained")
    press(pools, "Refill")
    expect(page.locator("#outcomes .bad")).to_contain_text("Refill the small pool:")
    press(backends, "Resume")
    expect(backends).not_to_contain_text("drained")
    press(pools, "Drain")
    expect(readiness).to_contain_text("Degraded")
    press(pools, "Resume")
    press(pools, "Refill")
    expect(page.locator("#outcomes")).to_contain_text("Refill the small pool: done.")
    expect(page.locator("#audit tbody tr").first).to_contain_text("refill_pool")
    entries = service.client.admin(routes.AUDIT_LOG, limit=8).entries
    assert [(each.operation, each.status == "success") for each in reversed(entries)] == [
        *[("maintenance", True)] * 2,
        ("drain_backend", True),
        ("refill_pool", False),
        *((name, True) for name in ("resume_backend", "drain_pool", "resume_pool", "refill_pool")),
    ]


def test_a_retry_gives_up_files_only_when_asked(page, service, open_console):
    env = make_stuck(service)
    open_console()
    dialog = page.get_by_role("dialog")
    expect(row_of(page, "stuck", env)).to_contain_text("awaits an operator")
    press(row_of(page, "stuck", env), "Retry")
    press(dialog, "Retry")
    expect(page.locator("#outcomes .bad")).to_contain_text("past the size limit")
    assert service.state_of(env) == State.STOPPING_FAILED
    press(row_of(page, "stuck", env), "Retry")
    dialog.get_by_role("checkbox").check()
    expect(dialog).to_contain_text("will be lost for good")
    press(dialog, "Retry")
    expect(page.locator("#outcomes .warn")).to_contain_text("without some results. Files stored: 1")
    expect(page.locator("#stuck")).to_contain_text("None.")


def test_a_retry_takes_back_an_earlier_consent_to_lose_files(page, service, open_console):
    env = make_stuck(service)
    # A file in the place of its folder of objects refuses this environment's uploads alone.
    (blocker := service.folder / "data/objects/jobs" / env.environment_id).touch()
    with pytest.raises(errors.ArtifactUploadFailed):
        service.client.destroy_environment(env, allow_partial=True)
    open_console()
    expect(row_of(page, "stuck", env)).to_contain_text("next when the store recovers")
    blocker.unlink()
    press(row_of(page, "stuck", env), "Retry")
    press(page.get_by_role("dialog"), "Retry")
    expect(page.locator("#outcomes .bad")).to_contain_text("past the size limit")
    assert service.state_of(env) == State.STOPPING_FAILED


def test_a_page_whose_rows_have_gone_gives_way_to_the_one_before(page, service, open_console):
    for _ in range(6):
        service.client.destroy_environment(service.create(), persist_outputs=False)
    page.clock.install()
    open_console()
    panel = page.locator("#unsettled")
    press(panel, "Next")
    expect(panel.locator("tbody tr")).to_have_count(1)
    service.client.mark_usage_settled(usage_ids=[service.client.list_pending_usage().records[5].id])
    page.clock.fast_forward(16_000)
    expect(panel.locator("tbody tr")).to_have_count(5)


@pytest.mark.parametrize(
    ("skips_upload", "warning", "stored"),
    [
        (False, "Whatever cannot be stored will be lost", 1),
        (True, "not stored yet will be lost", 0),
    ],
)
def test_force_destroy_loses_what_it_said(
    page, service, open_console, skips_upload, warning, stored
):
    env = make_stuck(service)
    open_console()
    dialog = page.get_by_role("dialog")
    press(row_of(page, "stuck", env), "Force-destroy")
    page.keyboard.press("Enter")
    expect(dialog).to_have_count(0)
    press(row_of(page, "stuck", env), "Force-destroy")
    dialog.get_by_role("checkbox").set_checked(skips_upload)
    expect(dialog).to_contain_text(warning)
    assert service.state_of(env) == State.STOPPING_FAILED
    press(dialog, "Force-destroy")
    expect(page.locator("#outcomes .warn")).to_contain_text(f"were lost. Files stored: {stored}")
    [record] = service.usage_of(env)
    assert (len(record.artifacts), record.artifacts_lost) == (stored, True)
    expect(row_of(page, "audit", env)).to_have_count(1)
    assert len(service.client.admin(routes.AUDIT_LOG, target_id=env.environment_id).entries) == 1


def test_force_destroy_says_that_a_workdir_stays(page, service, open_console):
    workdir = service.client.create_workdir(user_id="ada")
    env = service.create(workdir_id=workdir.workdir_id)
    service.client.write_file(env, "/workspace/f", "kept")
    open_console()
    press(row_of(page, "environments", env), "Force-destroy")
    expect(page.get_by_role("dialog")).to_contain_text("Its files are in a workdir, and stay.")
    press(page.get_by_role("dialog"), "Force-destroy")
    expect(page.locator("#environments")).to_contain_text("No environment is live.")
    assert [each.name for each in service.client.list_workdir_files(workdir).entries] == ["f"]


def test_an_outage_marks_the_figures_as_old_and_a_refresh_keeps_the_focus(page, open_console):
    page.clock.install()
    open_console()
    backends = page.locator("#backends")
    backends.get_by_role("button").focus()
    page.context.set_offline(True)
    page.clock.fast_forward(6000)
    expect(backends.get_by_role("alert")).to_have_text("The service does not answer.")
    expect(backends).to_contain_class("stale")
    page.context.set_offline(False)
    page.clock.fast_forward(6000)
    expect(backends).not_to_contain_class("stale")
    expect(backends.get_by_role("button")).to_be_focused()


def test_an_operator_pauses_resumes_and_deletes_a_snapshot(page, service, open_console):
    env = service.create()
    service.client.snapshot_environment(env, name=MARKUP)
    open_console()
    row, dialog = row_of(page, "environments", env), page.get_by_role("dialog")
    press(row, "Pause…")
    press(dialog, "Pause")
    expect(page.locator("#outcomes")).to_contain_text("can be frozen")
    press(row, "Pause…")
    dialog.get_by_role("checkbox").check()
    press(dialog, "Pause")
    expect(row).to_contain_text(re.compile(r"PAUSEDon diskexpires \d{4}"))
    expect(page.locator("#backends")).to_contain_text("and 1 paused (0 frozen)")
    press(row, "Resume…")
    press(dialog, "Resume")
    expect(page.locator("#outcomes")).to_contain_text("without its processes")
    assert service.state_of(env) == State.RUNNING

    expect(row_of(page, "snapshots", env)).to_contain_text(MARKUP)
    press(row_of(page, "snapshots", env), "Delete…")
    press(dialog, "Delete")
    expect(page.locator("#snapshots")).to_contain_text("No snapshot is stored.")
    assert service.client.list_snapshots(user_id="ada").snapshots == []


def test_each_run_says_how_it_ended_and_what_it_cost(page, service, open_console):
    client, ended = service.client, {}
    for command, text in {"exit 3": "exit 3", "sleep 60": "timed out", "true": "exit 0"}.items():
        ended[text] = env = service.create("runs", labels={"job": command})
        client.execute_command(env, command, timeout_seconds=0.2 if "sleep" in command else 60)
        client.destroy_environment(env)
    client.mark_usage_settled(usage_ids=[service.usage_of(env)[0].id])
    lost = make_stuck(service, user_id="runs")
    client.admin(routes.DESTROY, environment_id=lost.environment_id)
    open_console()
    panel = page.locator("#environments")
    panel.get_by_label("Search").fill("runs")
    for text, each in ended.items():
        settlement = "settled" if each is env else "not settled"
        row = rf"\d{{4}}-\d\d-\d\d .*by its owner{text}.*1 billed minute{settlement}"
        expect(row_of(page, "environments", each)).to_contain_text(re.compile(row))
    expect(row_of(page, "environments", lost)).to_contain_text("force-destroyedresults lost")
    for term in ("job=exit 3", "sleep 60", lost.environment_id):
        panel.get_by_label("Search").fill("none")
        expect(panel.locator("tbody tr")).to_have_count(0)
        panel.get_by_label("Search").fill(term)
        expect(panel.locator("tbody tr")).to_have_count(1)

    page.get_by_label("User to total").fill("runs")
    totals = page.locator("#users tbody a")
    expect(totals).to_have_text(["4", "4", "1"])
    totals.nth(1).click()
    expect(panel.locator("tbody tr")).to_have_count(4)
    totals.nth(2).click()
    expect(panel.locator("tbody tr")).to_have_text([re.compile(lost.environment_id)])
    failures = page.locator("#usage").get_by_role("link", name="Failures")
    count = int(failures.inner_text().split()[-1])
    failures.click()
    expect(panel.get_by_role("button", name="Only ended since")).to_be_visible()
    expect(panel.locator("tbody tr")).to_have_count(count)

    expect(page.locator("#audit")).not_to_contain_text("mark_settled")
    page.get_by_label("Entries").select_option("true")
    expect(page.locator("#audit")).to_contain_text("mark_settled")


def test_an_environments_page_tells_its_story_and_is_reached_by_keyboard(
    page, service, open_console
):
    client = service.client
    env = service.create(egress_policy="deny", labels={"note": MARKUP})
    client.execute_command(env, "echo FIRST >&2; seq 9000 >&2; echo '<b>LAST</b>' >&2; exit 3")
    client.execute_command(
        env, "python3 -c 'from urllib.request import *; urlopen(\"http://a.test\")' 2>&-"
    )
    client.execute_command(env, "echo kept > small; seq 9000 > large")
    client.start_command(env, "sleep 600")
    open_console()
    page.get_by_label("Search").focus()
    page.keyboard.type(env.environment_id)
    link = row_of(page, "environments", env).get_by_role("link")
    for _ in range(3):
        page.keyboard.press("Tab")
    expect(link).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name=env.environment_id)).to_be_focused()
    commands = page.locator("#commands tbody tr")
    expect(commands.first).to_contain_text("sleep 600in the backgroundrunning")
    expect(commands.last).to_contain_text(re.compile(r"FIRST.*left out.*<b>LAST</b>.*exit 3", re.S))
    expect(page.locator("#egress")).to_contain_text("a.test is refused: the egress policy is deny")
    expect(page.locator("#resources meter")).to_have_count(3)
    expect(page.locator("#facts")).to_contain_text(MARKUP)

    client.destroy_environment(env, allow_partial=True)
    page.reload()
    expect(commands.first).to_contain_text("in the backgroundstopped")
    expect(page.locator("#files")).to_contain_text(
        re.compile("some results lost.*/workspace/largelost: file too large.*/workspace/small5 B")
    )
    expect(page.locator("#bill")).to_contain_text(re.compile("Billed1 minute.*not settled"))
    expect(page.locator("#states .badge")).to_contain_text(["RUNNING", "STOPPING", "STOPPED"])
    expect(page.locator("#resources")).to_contain_text("Largest process")
    assert_fits_any_width(page)
    assert page.locator("img, b").count() == 0
    page.go_back()
    expect(page.get_by_label("Search")).to_have_value(env.environment_id)
    page.evaluate("location.hash = '#/environments/absent%'")
    expect(page.locator("#environment .fault")).to_contain_text("there is no such environment")


def test_a_pool_is_resized_and_reset(page, service, open_console):
    open_console()
    pools, dialog = page.locator("#pools"), page.get_by_role("dialog")
    for size, shown in (("2", "of 2.*resized from 1"), ("0", "0 of 0"), ("", "of 1(?!.*resized)")):
        press(pools, "Resize")
        expect(dialog.get_by_label("Warm sandboxes")).to_be_focused()
        dialog.get_by_label("Warm sandboxes").fill(size)
        page.keyboard.press("Enter")
        expect(pools).to_contain_text(re.compile(shown))
        wait_for(lambda size=size: len(service.warm_ids()) == int(size or 1), "the pool", 60)
    pools.get_by_role("link", name="of 1").click()
    expect(page.locator("#environments tbody tr")).to_contain_text(["warm sandbox"])


def test_a_full_service_says_so_and_leads_to_what_fills_it(page, service, open_console):
    held = [service.create(f"user{number}") for number in range(CAPACITY)]
    open_console()
    readiness = page.locator("#readiness")
    expect(readiness).to_contain_text("FullEvery place is taken. A new environment waits")
    expect(page.locator("#backends")).to_contain_text(f"full{CAPACITY} of {CAPACITY}")
    readiness.get_by_role("link", name="Every place").click()
    expect(page.get_by_label("Show")).to_have_value("active")
    expect(page.locator("#environments tbody tr")).to_have_count(CAPACITY)
    with pytest.raises(errors.CapacityExhausted):
        service.create()
    service.client.destroy_environment(held[0])
    page.reload()
    expect(readiness).to_contain_text("New environments are accepted")


def test_the_main_path_works_in_firefox(service, console_url):
    env = service.create("fox")
    service.client.execute_command(env, "echo oops >&2; exit 3")
    with firefox() as launched:
        page = launched.new_page(ignore_https_errors=True)
        page.goto(console_url)
        sign_in(page, service.admin_token)
        page.get_by_label("Search").fill("fox")
        row_of(page, "environments", env).get_by_role("link").click()
        expect(page.locator("#commands")).to_contain_text(re.compile(r"oops\s*exit 3"))
        press(page.locator("#facts"), "Force-destroy")
        press(page.get_by_role("dialog"), "Force-destroy")
        expect(page.locator("#bill")).to_contain_text("Billed1 minute")
    service.client.mark_usage_settled(usage_ids=[service.usage_of(env)[0].id])
