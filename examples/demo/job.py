"""Sends a CSV file through a sandbox on the service that the environment names."""

import sys
from pathlib import Path

from gateway_client import SyncComputeClient

here = Path(__file__).parent
inputs = [here / "weather.csv", here / "analyse.py"]

with SyncComputeClient.from_env() as client:
    with client.job(inputs, output=sys.argv[1]) as job:
        names = ", ".join(entry.name for entry in client.list_dir(job).entries)
        print(f"1. The sandbox {job.environment_id} holds: {names}")
        ran = client.execute_command(job, "python3 analyse.py weather.csv && id")
        print(f"2. It ran the analysis, with exit code {ran.exit_code}:\n{ran.stdout}{ran.stderr}")
    if ran.exit_code:
        sys.exit(ran.exit_code)

    [report] = job.files
    print(f"3. It was destroyed, and {report} came back:\n\n{report.read_text(encoding='utf-8')}")

    records = client.list_pending_usage().records
    [usage] = [record for record in records if record.environment_id == job.environment_id]
    shown = {"environment_id", "user_id", "runtime_seconds", "command_count", "resource_class"}
    print("4. Its usage record waits to be settled:")
    print(usage.model_dump_json(include=shown | {"artifacts", "settled"}, indent=2))
