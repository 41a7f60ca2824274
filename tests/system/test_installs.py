import shutil

import pytest

from tests.harness.dev import Dev
from tests.harness.installs import CHECKOUT, run


@pytest.fixture(scope="module")
def git_url(installs):
    """A repository of the checkout's present files, so that uncommitted work is tested too."""
    copy = installs.folder / "repository"
    listed = run(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT
    )
    for name in listed.split("\0"):
        if (CHECKOUT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, copy / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for step in (["init"], ["add", "."], [*author, "commit", "--message=test"]):
        run("git", *step, cwd=copy)
    return f"git+file://{copy}"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_service_runs_a_job(installs, git_url, tmp_path, source):
    programs = installs.from_wheel if source == "wheel" else installs.install("git", git_url)
    (tmp_path / "in").write_text("abc")
    with Dev(tmp_path, program=programs / "exec-service") as dev:
        assert dev.run("--input", "in", "--", "tr a-z A-Z < in | tee out")[:2] == (0, "ABC")
    assert (tmp_path / "outputs/out").read_text() == "ABC"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_client_runs_a_job_alone(installs, git_url, service, source):
    from_git = f"exec-service-gateway-client @ {git_url}#subdirectory=gateway_client"
    wanted = installs.client_wheel if source == "wheel" else from_git
    programs = installs.install(f"client-{source}", wanted)
    script = f"""
from importlib.util import find_spec
from gateway_client import SyncComputeClient
client = SyncComputeClient({service.url!r}, {service.secret!r})
with client.job() as job:
    print(client.execute_command(job, "printf hi").stdout)
print([name for name in ("daemon", "supervisor", "runtime", "workers", "trio") if find_spec(name)])
"""
    assert run(programs / "python", "-I", "-c", script) == "hi\n[]\n"


def test_a_gateway_needs_no_server_dependency(installs, minio, tmp_path):
    programs = installs.install("gateway", f"{installs.client_wheel}[storage]")
    script = """
import asyncio
from importlib.util import find_spec
from gateway_client.gateway import Gateway

async def main():
    gateway = Gateway.from_env()
    async with gateway.lifespan():
        print((await gateway.storage.put_file("ada", "f", b"x")).logical_path)

asyncio.run(main())
servers = "daemon runtime trio quart hypercorn podman apsw aiobotocore structlog deepagents"
print([name for name in servers.split() if find_spec(name)])
"""
    said = run(programs / "python", "-I", "-c", script, env=minio.variables(), cwd=tmp_path)
    assert said == "/__global__/f\n[]\n"
    assert "import-workdir" in run(programs / "exec-gateway", "--help")
