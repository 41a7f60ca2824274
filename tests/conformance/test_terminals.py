import hashlib
import random

import pytest

from tests.harness.terminals import PROMPT, Remote, check_job_control

pytestmark = pytest.mark.reuses_env

SIGNAL_KEYS = b"\x03\x1a\x1c"


@pytest.mark.needs("linux")
def test_a_terminal_is_dev_tty_and_signals_its_foreground_job(client, env):
    with Remote(client, env) as user:
        assert "own-tty" in user.run("echo own-$(echo tty) > /dev/tty")
        user.start_job()
        user.connection.send_signal("SIGTERM")
        user.expect(PROMPT)


def test_a_terminal_has_job_control_and_outlives_its_connections(client, env, processes, is_linux):
    counted = client.get_environment_status(env).command_count
    with Remote(client, env, rows=30, columns=100, cwd="/tmp", env={"V": "é"}) as user:
        assert "30 100\r\n/tmp é xterm-256color\r\n" in user.run("stty size; echo $PWD $V $TERM")
        check_job_control(user)
        user.start_job("read line; stty size")
        user.connection.resize(41, 123)
        user.connect()
        assert "41 123" in user.run("")

        paste = random.Random(1).randbytes(700_000)
        if not is_linux:
            paste = paste.translate(None, SIGNAL_KEYS)
        user.type(f"stty raw -echo; echo go-$((6*7)); head -c {len(paste)} > pasted; stty sane\r")
        user.expect("go-42")
        user.connection.send(paste)
        user.expect(PROMPT)
        assert hashlib.sha256(paste).hexdigest() in user.run("sha256sum pasted")

        user.run("(setsid sleep 701 &)")
        user.type("exit 7\r")
        user.rest()
        assert (user.connection.status.exit_code, user.connection.dropped_bytes) == (7, 0)
    assert client.get_environment_status(env).command_count == counted + 1

    with client.connect_terminal(env, user.terminal_id) as replay:
        assert b"41 123" in b"".join(iter(replay.receive, b""))
    assert "sleep 701" in processes()
    assert client.close_terminal(env, user.terminal_id).exit_code == 7
    assert "sleep 701" not in processes()
