import json
from pathlib import Path

import pytest

from tests.harness import traces
from tests.harness.installs import run
from tests.harness.protected_origin import ProtectedOrigin
from tests.harness.snapshots import output_of

# Above 1 MiB, git sends its pack in chunks. The second git stays, with all that it has received.
PUSH = """set -e
git init -q; head -c 1500000 /dev/urandom > data; git add data
git -c user.name=a -c user.email=a commit -qm pushed
git remote add origin https://ada:$TOKEN@{host}/repository
git push -q origin HEAD:refs/heads/work
(echo list; exec sleep 600) | git remote-https origin > /tmp/listed 2>&1 &
until [ -s /tmp/listed ]; do sleep .02; done; grep -o refs/heads/work /tmp/listed
echo $TOKEN"""


@pytest.mark.needs("tools", "python")
def test_git_pushes_with_a_secret_that_the_sandbox_has_no_trace_of(
    service, client, tmp_path, is_linux
):
    with ProtectedOrigin(service, tmp_path) as origin:
        env = service.create(secrets=origin.secrets)
        listed, placeholder = output_of(client, env, PUSH.format(host=origin.host)).split()
        backwards = " ".join(each[::-1] for each in (placeholder, origin.token, origin.basic))
        found = client.execute_command(
            env,
            "python3 - /workspace /__global__ /tmp $HOME /dev/shm /.exec/state /.exec/control",
            stdin=Path(traces.__file__).read_text(),
            env={"BACKWARDS": backwards},
        )
    assert run("git", "-C", origin.repository, "log", "--format=%s", "work") == "pushed\n"
    assert listed == "refs/heads/work"
    # Under gVisor, user code can read no other process's memory.
    has_placeholder = ["environment", "file", *["memory"] * is_linux]
    assert json.loads(found.stdout) == [has_placeholder, [], []], found
