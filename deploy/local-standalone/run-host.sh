#!/usr/bin/env bash
# run-host.sh [start|stop|restart]: the service, in the background. Stopping leaves sandboxes running.
set -euo pipefail
# shellcheck source=deploy/local-standalone/common.sh
. "$(dirname "$0")/common.sh"

start_service() {
  local config
  config=$(realpath "${EXEC_CONFIG:-$HERE/config.local.yaml}")
  load_settings
  "$ROOT/scripts/build-image"
  if [ -z "${EXEC_PODMAN_SOCKET:-}" ]; then
    export EXEC_PODMAN_SOCKET=$EXEC_STATE_DIR/podman.sock
    start podman "${PODMAN[@]}" system service --time=0 "unix://$EXEC_PODMAN_SOCKET"
    wait_for podman podman --url "unix://$EXEC_PODMAN_SOCKET" version
  fi
  EXEC_PORT=$(port_of "$EXECUTION_SERVICE_URL")
  export EXEC_PORT EXEC_DATABASE_DIR=$EXEC_STATE_DIR
  start service exec-service serve --config "$config"
  wait_for service exec-service admin stats
  exec-service admin readiness >/dev/null || say "It is not ready yet; ask: exec-service admin readiness"
  say "The service is at $EXECUTION_SERVICE_URL. The Gateway's settings are in $ENV_FILE"
}

case ${1:-start} in
start) start_service ;;
stop) stop service && stop podman ;;
restart)
  stop service
  start_service
  ;;
*) die "usage: $0 [start|stop|restart]" ;;
esac
