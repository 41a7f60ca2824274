from concurrent.futures import ThreadPoolExecutor

from gateway_client import SyncComputeClient
from tests.harness.commands import running
from tests.harness.daemon import Daemon
from tests.harness.requests import refusal
from tests.harness.waiting import wait_for

LIMITS = {"throttle.user_calls_in_flight": 1, "throttle.calls_in_flight": 2}


def test_past_a_limit_a_call_is_refused_undone_and_the_client_sends_it_again():
    with Daemon(settings=LIMITS) as service, ThreadPoolExecutor() as pool:
        ours, theirs = service.create(), service.create("bob")
        patient = SyncComputeClient(service.url, service.secret, retry_seconds=60)
        tally = {"environment_id": ours.environment_id, "command": "echo once >> tally"}
        with running(service, ours, "true"):
            answer = service.post("execute_command", **tally)
            assert (*refusal(answer)[:2], answer.headers["retry-after"]) == (
                429,
                "TooManyCalls",
                "1",
            )
            with running(service, theirs, "true"):
                answer = service.post("list_environments", {"user_id": "cyd"})
                assert (*refusal(answer)[:2], answer.headers["retry-after"]) == (
                    503,
                    "Overloaded",
                    "1",
                )
                assert service.client.check_health()
            call = pool.submit(patient.execute_command, ours, f"{tally['command']}; cat tally")
            wait_for(lambda: service.log_text().count("TooManyCalls") > 1, "its first refusal")
        assert call.result().stdout == "once\n"
        patient.close()
