"""The console's tests on Pods, behind the documented nginx block: under a prefix, with TLS.

Left out are those about bubblewrap or about paging, which would only make many Pods.
"""

import pytest

from tests.harness.cluster import PodDaemon
from tests.harness.console import CAPACITY, SETTINGS
from tests.harness.proxies import documented_nginx
from tests.system.test_console import (  # noqa: F401
    test_a_full_service_says_so_and_leads_to_what_fills_it,
    test_a_pool_is_resized_and_reset,
    test_a_retry_gives_up_files_only_when_asked,
    test_an_environments_page_tells_its_story_and_is_reached_by_keyboard,
    test_an_operator_pauses_resumes_and_deletes_a_snapshot,
    test_each_run_says_how_it_ended_and_what_it_cost,
    test_force_destroy_loses_what_it_said,
    test_maintenance_drains_and_refills_reach_the_service,
    test_nothing_is_shown_without_the_token_and_signing_out_forgets_it,
    test_the_chart_has_each_run_in_its_hour_and_its_day,
    test_the_main_path_works_in_firefox,
    test_users_text_stays_text_on_a_screen_of_any_width,
)


@pytest.fixture(scope="module")
def service(namespace):
    with PodDaemon(namespace, SETTINGS | {"kubernetes.max_global_envs": CAPACITY}) as daemon:
        yield daemon
        daemon.assert_no_traceback()


@pytest.fixture(scope="module")
def console_url(service):
    with documented_nginx(service.url) as url:
        yield f"{url}/console"
