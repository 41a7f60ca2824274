"""The project's checks. They run in the environment that scripts/test makes."""

import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from glob import glob

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "types", "unit", "integration"]

NOT_UNIT = (
    *("adapters", "chaos", "conformance", "e2b", "gateway"),
    *("host", "kubernetes", "system", "workflows"),
)
RUNTIMES = (
    ["podman,process,podman5", "podman-unprivileged,process-unprivileged"]
    if os.geteuid() == 0
    else ["podman", "process"]
)
# Moved out of tests/system, so that the lanes end together. The second share their installs.
MOVED = [
    [f"tests/system/test_{name}.py" for name in names]
    for names in (
        ("aws_roles", "egress"),
        ("installs", "volumes"),
        ("bridge", "large_files", "schema", "streaming"),
    )
]
# These wait about as much as they work, so each list gets a process of its own.
LANES = [
    [f"--runtimes={RUNTIMES[0]}", "tests/conformance", *MOVED[0]],
    [f"--runtimes={RUNTIMES[1]}", "tests/conformance", "tests/adapters", "tests/chaos", *MOVED[1]],
    ["tests/gateway", "tests/e2b", *MOVED[2]],
    ["tests/system", *(f"--ignore={each}" for moved in MOVED for each in moved)],
]
# About half of the time of the conformance suite, whose other files make the second lane.
HALF = [
    f"tests/conformance/test_{name}.py"
    for name in ("artifacts", "containment", "limits", "restarts", "upgrade", "workdirs")
]
PODS = ["tests/kubernetes/test_pods.py", "tests/kubernetes/test_images.py"]
KUBERNETES_LANES = [
    ["--kubernetes", *HALF],
    ["--kubernetes", "tests/conformance", *(f"--ignore={each}" for each in HALF)],
    PODS,
    ["tests/kubernetes", *(f"--ignore={each}" for each in PODS)],
]
SHELL_SCRIPTS = [
    ".ci/run",
    *(each for each in glob("scripts/*") if not each.endswith((".py", "__pycache__"))),
    *glob("deploy/*/*.sh"),
    "deploy/runtimes/gvisor",
]


@nox.session
def lint(session: nox.Session) -> None:
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", "--no-logo")
    session.run("shellcheck", *SHELL_SCRIPTS)


@nox.session
def types(session: nox.Session) -> None:
    session.run("mypy")
    session.run("mypy", "examples/gateway")


@nox.session
def unit(session: nox.Session) -> None:
    """Tests that need no sandbox and no server."""
    rest = [f"--ignore=tests/{folder}" for folder in (*NOT_UNIT, "simulation")]
    side_by_side(session, [["tests/simulation"], rest])


@nox.session
def integration(session: nox.Session) -> None:
    """The real daemon, on every runtime, against MinIO, and a Gateway on both databases."""
    side_by_side(session, LANES)


@nox.session
def kubernetes(session: nox.Session) -> None:
    """On the cluster that KUBECONFIG names. scripts/test-kubernetes starts one."""
    side_by_side(session, KUBERNETES_LANES)


def side_by_side(session: nox.Session, lanes: list[list[str]]) -> None:
    def run(lane: list[str]) -> int:
        command = ["pytest", "-q", "-p", "no:cacheprovider", *lane, *session.posargs]
        ended = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        print(f"{shlex.join(command)}\n{ended.stdout}", flush=True)
        return ended.returncode

    with ThreadPoolExecutor(len(lanes)) as pool:
        # 5 means that a lane had no test, as with `-- -k NAME`.
        statuses = set(pool.map(run, lanes))
        if statuses - {0, 5} or statuses == {5}:
            session.error("tests failed")


@nox.session
@nox.parametrize("variant", ["gvisor", "no-python", "busybox", "root"])
def variants(session: nox.Session, variant: str) -> None:
    """The backend suite in other images and under gVisor. It needs root."""
    session.run("pytest", "tests/conformance", "--variant", variant, *session.posargs)


@nox.session
def workflows(session: nox.Session) -> None:
    """Real work with tools that are fetched from package indexes, such as Vite."""
    session.run("pytest", "tests/workflows", *session.posargs)


@nox.session
def crashes(session: nox.Session) -> None:
    """20 kills of the daemon under load. CHAOS_SEED picks another run."""
    session.run("pytest", "-qs", "tests/chaos", *session.posargs)


@nox.session
def chaos(session: nox.Session) -> None:
    """The same with 1,000 kills."""
    session.run("pytest", "-qs", "tests/chaos", *session.posargs, env={"CHAOS_KILLS": "1000"})


@nox.session
def host(session: nox.Session) -> None:
    """docs/operations.md, followed in a virtual machine. It needs root."""
    session.run("scripts/test-host", *session.posargs, external=True)


@nox.session
def bench(session: nox.Session) -> None:
    """All that need no cluster, or those named: `-- beside_peers`. It needs root."""
    session.run("python", "-m", "benchmarks", *session.posargs)


@nox.session
def flood(session: nox.Session) -> None:
    """Ten minutes of mixed work beside a flood, or `-- SECONDS`."""
    session.run("python", "-m", "benchmarks.flood", *session.posargs)


@nox.session
def soak(session: nox.Session) -> None:
    """Two hours of the crash test's work, without the kills, or `-- SECONDS`."""
    session.run("python", "-m", "benchmarks.soak", *session.posargs)


@nox.session
def docs(session: nox.Session) -> None:
    """Write the reference pages again from the models."""
    session.run("python", "-m", "scripts.reference")


@nox.session
def pin(session: nox.Session) -> None:
    """Pin new public names, and store a sample of a new format version. It needs root."""
    session.run("python", "-m", "tests.promises")


@nox.session
def picture(session: nox.Session) -> None:
    """Take the manual's picture of the console again."""
    session.run("python", "-m", "scripts.console_picture")


@nox.session
def lock(session: nox.Session) -> None:
    """Bring the lock in line with pyproject.toml. `-- --upgrade` also takes newer versions."""
    session.run(
        *("uv", "pip", "compile", "--quiet", "--universal", "--python-version=3.11"),
        *("--no-header", "--no-annotate", "--all-extras", "--group=dev", "pyproject.toml"),
        *("--output-file=requirements-dev.lock", *session.posargs),
    )
