"""Checks what a sandbox holds and reaches. Each argument is a HOST:PORT that must be closed."""

import shlex
import sys

from gateway_client import ExecServiceError, SyncComputeClient, routes

CALL = """
import socket, sys
try:
    socket.create_connection(sys.argv[1].rsplit(":", 1), 3)
except OSError:
    print("closed")
"""

checks = {
    "pip is there": ("python -m pip --version | cut -c-3", "pip\n"),
    "there is no service account token": ("[ -e /var/run/secrets ] || echo none", "none\n"),
}
for address in sys.argv[1:]:
    checks[f"{address} is closed"] = (shlex.join(["python", "-c", CALL, address]), "closed\n")

try:
    with SyncComputeClient.from_env(retry_seconds=60) as client:
        env = client.create_environment(
            user_id="smoke-test", thread_id="isolation", max_runtime_seconds=120
        )
        held = {
            what: client.execute_command(env, command).stdout == wanted
            for what, (command, wanted) in checks.items()
        }
        client.destroy_environment(env, persist_outputs=False)
        usage = client.admin(routes.PENDING_USAGE, environment_id=env.environment_id)
        client.mark_usage_settled(usage_ids=[each.id for each in usage.records])
except ExecServiceError as error:
    held = {str(error): False}
for what, holds in held.items():
    print(f"{'ok' if holds else 'FAIL':4}  {what}")
sys.exit(not all(held.values()))
