#!/usr/bin/env bash
# Takes a job through the running service, restarts the service, and looks for the job's usage.
# EXEC_RESTART_COMMAND restarts one that run-host.sh did not start: systemctl restart exec-service
set -euo pipefail
# shellcheck source=deploy/local-standalone/common.sh
. "$(dirname "$0")/common.sh"

[ -e "$ENV_FILE" ] || die "$ENV_FILE does not exist; run run-minio.sh and run-host.sh first"
load_settings
exec python "$HERE/../smoke_test.py" "${EXEC_RESTART_COMMAND:-$(printf '%q restart' "$HERE/run-host.sh")}"
