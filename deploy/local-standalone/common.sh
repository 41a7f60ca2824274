# shellcheck shell=bash
# Sourced by the scripts here: the shared settings, and processes that run in the background.

HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=scripts/setup.sh
. "$HERE/../../scripts/setup.sh"

ENV_FILE=${EXEC_ENV_FILE:-$ROOT/.env.local}
EXEC_STATE_DIR=$(realpath -m "${EXEC_STATE_DIR:-${XDG_DATA_HOME:-$HOME/.local/share}/exec-service}")
export EXEC_STATE_DIR

# Fills in the blanks of the settings file, and exports it. The file is parsed, never run.
load_settings() {
  local exports
  make_venv
  (umask 077 && mkdir -p "$EXEC_STATE_DIR")
  exports=$(python "$HERE/settings.py" "$ENV_FILE")
  eval "$exports"
}

port_of() { python -c 'import sys, urllib.parse as p; print(p.urlsplit(sys.argv[1]).port or 80)' "$1"; }

# A pid file also holds the process's start time, so that a reused id is never signalled.
birth_of() { sed 's/.*) //' "/proc/$1/stat" 2>/dev/null | awk '$1 != "Z" {print $20}'; }

is_running() {
  local pid birth
  read -r pid birth 2>/dev/null <"$EXEC_STATE_DIR/$1.pid" && [ "$(birth_of "$pid")" = "${birth:-none}" ]
}

# start NAME COMMAND...
start() {
  local name=$1
  shift
  is_running "$name" && return
  env --chdir="$EXEC_STATE_DIR" setsid "$@" </dev/null >>"$EXEC_STATE_DIR/$name.log" 2>&1 &
  echo "$! $(birth_of $!)" >"$EXEC_STATE_DIR/$name.pid"
}

stop() {
  is_running "$1" || return 0
  kill "$(cut -d' ' -f1 "$EXEC_STATE_DIR/$1.pid")"
  while is_running "$1"; do sleep 0.1; done
}

# wait_for NAME COMMAND...: until the command succeeds.
wait_for() {
  local name=$1 give_up=$((SECONDS + 90))
  shift
  while is_running "$name" && ((SECONDS < give_up)); do
    "$@" >/dev/null 2>&1 && return
    sleep 0.2
  done
  tail -n 5 "$EXEC_STATE_DIR/$name.log" >&2
  die "$name did not get ready; its log is $EXEC_STATE_DIR/$name.log"
}
