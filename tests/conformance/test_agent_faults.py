import contextlib
import os
import signal

import pytest

from gateway_client import State, errors
from runtime.backends.local.podman_service import podman_command
from runtime.protocol import frames
from runtime.protocol.frames import Frame
from tests.harness.commands import SLEEP_RUNS, running
from tests.harness.waiting import wait_for

IMPOSTOR = """
import socket, time
end = time.monotonic() + 60
while time.monotonic() < end:
    with socket.socket(socket.AF_UNIX) as daemon:
        if daemon.connect_ex("/.exec/control/daemon.sock") == 0:
            try:
                heard = daemon.recv(100)
            except OSError:
                heard = b""
            with open("/tmp/heard", "a") as log:
                print(heard, file=log)
    time.sleep(0.001)
"""


@pytest.mark.local
def test_a_dead_agent_is_reported_and_costs_neither_files_nor_bill(service, client, minio, env, sh):
    sh("echo kept > f; sleep 300 &", idempotency_key="before")
    service.kill_agent(env.environment_id)
    with pytest.raises(errors.OutcomeUnknown):
        sh("echo kept > f; sleep 300 &", idempotency_key="before")
    with pytest.raises(errors.SandboxRestarted, match="processes were lost"):
        sh("true")
    assert sh("cat f").stdout == "kept\n"

    service.kill_agent(env.environment_id)
    ended = client.destroy_environment(env)
    assert minio.contents(ended) == {"/workspace/f": b"kept\n"}
    [record] = service.usage_of(env)
    assert (record.usage_estimated, record.artifacts_lost) == (False, False)


def test_a_command_whose_agent_dies_gets_an_error_and_never_a_status(service, env, sh):
    with running(service, env, "true") as call:
        service.kill_agent(env.environment_id)
        with pytest.raises(errors.SandboxRestarted, match="outcome is unknown"):
            call.result()
    assert sh("echo next").stdout == "next\n"


def test_a_result_arrives_after_the_channel_drops(service, env, sh):
    with running(service, env, "echo t >> tally; echo done; exit 5") as call:
        service.drop_channel(env.environment_id)
    assert (call.result().stdout, call.result().exit_code) == ("done\n", 5)
    assert sh("cat tally").stdout == "t\n"


@pytest.mark.local
@pytest.mark.any_user
def test_a_wrong_hash_or_a_store_error_among_inputs_leaves_the_channel_alone(
    service, client, minio, env
):
    """With the agent stopped, the good inputs are in mid-write when the bad one cancels them.

    The bad one is read-only, so the daemon writes it without the agent.
    """
    good = minio.put("/workspace/good", bytes(1_500_000))
    others = [good.model_copy(update={"mount_path": f"/workspace/{n}"}) for n in range(4)]
    wrong = minio.put("/workspace/wrong", bytes(5_000_000), sha256="0" * 64, read_only=True)
    missing = wrong.model_copy(update={"object_key": "inputs/missing"})

    def channel_id():
        client.list_dir(env)
        with service.agent_socket(env.environment_id) as channel:
            return os.fstat(channel.fileno()).st_ino

    before = channel_id()
    for bad in [wrong] * 9 + [missing]:
        service.signal_agent(env.environment_id, signal.SIGSTOP)
        try:
            with pytest.raises((errors.InputObjectCorrupt, errors.InputObjectMissing)):
                client.add_inputs(env, [*others, bad], overwrite=True)
        finally:
            service.signal_agent(env.environment_id, signal.SIGCONT)
        assert channel_id() == before
    assert service.state_of(env) == State.RUNNING


@pytest.mark.local
def test_user_code_cannot_pose_as_the_agent(service, client, env, sh, python3):
    client.write_file(env, "/tmp/impostor.py", IMPOSTOR)
    sh(f"{python3} /tmp/impostor.py &")
    heard = service.sandbox_folder(env.environment_id) / "tmp/heard"
    # With the agent held still, the impostor is the only one that dials.
    service.signal_agent(env.environment_id, signal.SIGSTOP)
    service.drop_channel(env.environment_id)
    wait_for(lambda: heard.exists() and heard.stat().st_size > 20, "the impostor to connect")
    service.signal_agent(env.environment_id, signal.SIGCONT)
    assert set(sh("cat /tmp/heard").stdout.split()) == {"b''"}


@pytest.mark.parametrize(
    "nonsense",
    [
        b"\xff" * 4096,
        Frame(frames.RESULT, 10**6, b"{}").encode() * 1000,
        Frame(frames.REQUEST, 0, b"{}").encode(),
        b"\x02\x00\x00\x00\x00\x00\x00\x00\x02\xff\xff\xff\xff",
    ],
    ids=["garbage", "endless frames", "a request", "a 4 GiB frame"],
)
@pytest.mark.local
def test_an_agent_that_talks_nonsense_harms_only_its_own_environment(service, env, sh, nonsense):
    neighbour = service.create()
    service.client.execute_command(neighbour, "sleep 300 &")
    sh("echo kept > f")
    with service.agent_socket(env.environment_id) as channel:

        def is_cut_off():
            try:
                channel.send(nonsense)
            except BlockingIOError:
                return False
            except ConnectionError:
                return True

        wait_for(is_cut_off, "the daemon to hang up")
    assert service.client.execute_command(neighbour, SLEEP_RUNS).exit_code == 0
    with pytest.raises(errors.SandboxRestarted):
        sh("true")
    assert sh("cat f").stdout == "kept\n"


@pytest.mark.local
def test_an_agent_that_keeps_dying_ends_its_environment_with_the_files_saved(
    service, minio, env, sh
):
    """In a Pod, the kubelet's back-off keeps the restarts few."""
    sh("echo kept > f")

    def kill_until_given_up():
        if service.state_of(env) != State.RUNNING:
            return True
        with contextlib.suppress(errors.Conflict, errors.ComputeUnavailable):
            service.client.list_dir(env)
            service.kill_agent(env.environment_id)
        return None

    wait_for(kill_until_given_up, "the daemon to give up", 60)
    [record] = wait_for(lambda: service.usage_of(env), "the usage record")
    assert (record.usage_estimated, record.artifacts_lost) == (True, False)
    assert minio.contents(record) == {"/workspace/f": b"kept\n"}


def test_destroy_ends_a_running_command_and_says_so(service, client, env):
    with running(service, env, "true") as call:
        client.destroy_environment(env, persist_outputs=False)
        assert (call.result().code, call.result().exit_code) == ("EnvironmentStopped", 143)


@pytest.mark.root
@pytest.mark.local
@pytest.mark.image
@pytest.mark.any_user
def test_an_operators_process_in_the_sandbox_does_not_trip_the_agent(service, client):
    env = service.create(resource_class="cramped")
    visit = ("exec", "--detach", "--user=0", env.created.resource_ref, "sleep", "300")
    service.account.run(*podman_command(), *visit)
    fill = "for n in 1 2 3; do head -c 12m /dev/zero > $n; done; sleep 60"
    assert client.execute_command(env, fill, timeout_seconds=30).code == "NoSpace"
