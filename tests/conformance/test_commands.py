import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway_client import errors
from tests.harness.daemon import memory_of, reset_peak_memory
from tests.harness.waiting import wait_for

pytestmark = pytest.mark.reuses_env


def test_output_is_exact_and_the_streams_are_apart(sh):
    assert sh(r"printf '\nq\n\n\nend'").stdout == "\nq\n\n\nend"
    result = sh("printf O; printf E >&2")
    assert (result.stdout, result.stderr, result.exit_code) == ("O", "E", 0)
    assert not (result.truncated or result.timed_out or result.oom_killed or result.code)

    invalid = sh(r"printf 'a\377b'; exit 4")
    assert (invalid.stdout, invalid.exit_code) == ("a\ufffdb", 4)


@pytest.mark.needs("bash")
def test_the_shell_is_bash(sh):
    assert sh("[[ a == a ]] && echo $0 $PWD").stdout == "bash /workspace\n"


def test_it_runs_as_sh_c_would(sh):
    assert sh("cat <<EOF\nline $((1 + 1))\nEOF").stdout == "line 2\n"
    assert sh("set -eu; false; echo unreached").exit_code == 1
    broken = sh("if then")
    assert (broken.exit_code, "syntax error" in broken.stderr) == (2, True)
    assert sh("--version").exit_code == 127
    assert (
        sh("[ -O . -a -O /__global__ -a -O ~ ] && mkdir /tmp/d && cp -a /tmp/d/. .").exit_code == 0
    )
    assert sh("kill -TERM $$").exit_code == 143
    assert sh("yes | head -1").model_dump(include={"stdout", "stderr"}) == {
        "stdout": "y\n",
        "stderr": "",
    }
    assert sh("cd /tmp; export LEFT=1; ls /proc/$$/fd; true").stdout == "0\n1\n2\n"
    assert sh("echo $PWD ${LEFT-unset}").stdout == "/workspace unset\n"


def test_stdin_is_closed_unless_given(sh):
    assert sh("wc -c", timeout_seconds=20).stdout == "0\n"
    assert sh("wc -c", stdin="温" * 300_000).stdout == "900000\n"
    assert sh("true", stdin="unread" * 100_000).exit_code == 0


def test_variables_and_cwd_arrive_unchanged(service, client):
    env = service.create(env={"A": "from create", "V": "overridden"})
    tricky = 'it\'s  two $x `id` "q"\n温'
    result = client.execute_command(
        env, 'printf "%s|%s|%s" "$V" "$A" "$PWD"', env={"V": tricky}, cwd="/tmp"
    )
    assert result.stdout == f"{tricky}|from create|/tmp"
    with pytest.raises(errors.FileNotFound, match="cwd /workspace/absent"):
        client.execute_command(env, "true", cwd="/workspace/absent")
    assert client.get_environment_status(env).command_count == 1


def test_a_background_child_holds_up_nothing_and_keeps_printing(sh, processes):
    result = sh("sleep 300 & echo up", timeout_seconds=20)
    assert (result.stdout, result.timed_out) == ("up\n", False)
    sh("(until [ -e go ]; do sleep .02; done; head -c 5000000 /dev/zero && touch printed) &")
    sh("touch go")
    wait_for(lambda: sh("test -e printed").exit_code == 0, "the background output to be taken")
    assert "sleep 300" in processes()


def test_a_timeout_gives_the_output_so_far_and_nothing_runs_on(sh, processes):
    result = sh("echo go; sleep 40; touch late", timeout_seconds=1)
    assert (result.stdout, result.exit_code, result.timed_out) == ("go\n", 124, True)
    assert result.code == "CommandTimeout"
    assert "sleep 40" not in processes()
    assert sh("ls").stdout == ""


def test_a_timeout_that_comes_before_the_shell_is_an_ordinary_timeout(sh):
    for _ in range(5):
        sh("sleep 300 &")
        assert sh("sleep 5", timeout_seconds=0.0001).timed_out


def test_a_timeout_kills_every_descendant_and_no_other_commands(sh, processes):
    sh("sleep 700 &")
    with ThreadPoolExecutor() as pool:
        other = pool.submit(sh, "until [ -e stop ]; do sleep .02; done; echo survived")
        tree = "sleep 701 & setsid sleep 702 & (setsid sleep 703 &); trap '' TERM; wait"
        assert sh(tree, timeout_seconds=0.5).timed_out
        assert {line for line in processes() if line.startswith("sleep 70")} == {"sleep 700"}
        sh("touch stop")
        assert other.result().stdout == "survived\n"


@pytest.mark.parametrize(
    "attack",
    [
        pytest.param("pkill -9 python3", marks=pytest.mark.needs("tools")),
        pytest.param("pkill -9 -f '[a]gent.pyz'", marks=pytest.mark.needs("tools", "linux")),
        "kill -9 -1",
        "kill -STOP $PPID",
        pytest.param("kill -9 1", marks=pytest.mark.needs("linux")),
    ],
)
def test_a_command_that_kills_other_processes_leaves_the_sandbox_working(sh, attack):
    sh("sleep 300 &")
    result = sh(f"{attack}; kill -INT 1; kill -TERM 1; echo alive; exit 3")
    assert (result.stdout, result.exit_code) == ("alive\n", 3)
    assert sh("echo next").stdout == "next\n"


@pytest.mark.any_user
def test_a_flood_is_cut_and_costs_no_memory(service, env, sh):
    def peaks():
        return memory_of(service.process.pid), service.agent_memory(env.environment_id)

    reset_peak_memory(service.process.pid)
    before = peaks()
    result = sh("head -c 500000000 /dev/zero; exit 6")
    assert (result.exit_code, result.truncated, len(result.stdout)) == (6, True, 2**20)
    for now, then in zip(peaks(), before, strict=True):
        assert now - then < 50 * 2**20


def test_output_is_cut_at_a_whole_character(sh):
    result = sh("printf 温度; printf ab >&2", max_output_bytes=4)
    assert (result.stdout, result.stderr, result.truncated) == ("温", "ab", True)
    assert not sh("printf 1234", max_output_bytes=4).truncated


def test_commands_run_side_by_side(client, env, sh):
    meet = "touch {0}; until [ $(ls | wc -l) = 10 ]; do sleep .02; done; echo {0}"
    before = client.get_environment_status(env).command_count
    with ThreadPoolExecutor(10) as pool:
        results = pool.map(lambda n: sh(meet.format(n), timeout_seconds=30).stdout, range(10))
    assert list(results) == [f"{n}\n" for n in range(10)]
    assert client.get_environment_status(env).command_count == before + 10


def test_a_key_runs_its_call_once(client, env, sh):
    command = "echo t >> tally; sleep .3; echo $$ $RANDOM$RANDOM"
    before = client.get_environment_status(env).command_count
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: sh(command, idempotency_key="k"), range(3)))
    assert results == [sh(command, idempotency_key="k")] * 3
    assert client.get_environment_status(env).command_count == before + 1
    with pytest.raises(errors.IdempotencyKeyReused):
        sh("echo other >> tally", idempotency_key="k")

    for _ in range(2):
        client.edit_file(env, "/workspace/tally", "t", "tt", idempotency_key="edit")
        client.write_file(env, "/workspace/w", "first", idempotency_key="write")
        sh("echo -n + >> w")
    assert sh("cat tally w").stdout == "tt\nfirst++"


def test_the_deadline_ends_a_command_and_the_bill(service, client, minio):
    env = service.create(max_runtime_seconds=2)
    result = client.execute_command(env, "echo kept > f; echo go; sleep 60", timeout_seconds=60)
    assert (result.stdout, result.timed_out) == ("go\n", True)
    [record] = wait_for(lambda: service.usage_of(env), "the usage record")
    assert record.runtime_seconds == 2
    assert minio.contents(record) == {"/workspace/f": b"kept\n"}
    with pytest.raises(errors.EnvironmentNotRunning, match="max_runtime_seconds"):
        client.execute_command(env, "true")
    time.sleep(0.05)
    assert client.destroy_environment(env).usage.runtime_seconds == 2


@pytest.mark.image
@pytest.mark.needs("python")
@pytest.mark.any_user
def test_the_image_analyses_and_plots_in_chinese(sh):
    script = (
        "import warnings; warnings.simplefilter('error')\n"
        "import numpy, pandas, matplotlib.pyplot as plt\n"
        "pandas.Series(numpy.arange(3)).plot(title='温度'); plt.savefig('plot.png')"
    )
    result = sh("python3 - && head -c 4 plot.png | tail -c 3 && pip --version", stdin=script)
    assert result.stdout.startswith("PNGpip "), result.stderr


@pytest.mark.image
@pytest.mark.needs("python")
def test_the_image_commits_and_can_make_a_virtual_environment(sh):
    # Debian packages ensurepip apart from Python. Running it would take seconds.
    result = sh(
        "python3 -c 'import ensurepip, venv' && git init -q"
        " && git -c user.name=a -c user.email=a@example.org commit -q --allow-empty -m first"
        " && git log --format=%s"
    )
    assert result.stdout == "first\n", result.stderr
