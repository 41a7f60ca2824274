#!/usr/bin/env bash
# Checks what a sandbox can reach, takes a job through the service in kubectl's current cluster,
# deletes the service's Pod, and looks for the job's usage.
#   --no-network-policy   for a cluster that does not enforce it: leave out what depends on it
#   --probe-metadata      also have the sandbox try the clouds' metadata address
set -euo pipefail
HERE=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=scripts/setup.sh
. "$HERE/../../scripts/setup.sh"

closed=() has_policy=true
for option in "$@"; do
  case $option in
  --no-network-policy) has_policy=false ;;
  --probe-metadata) closed+=(169.254.169.254:80) ;;
  *) die "usage: $0 [--no-network-policy] [--probe-metadata]" ;;
  esac
done
if $has_policy; then
  api=(kubectl --namespace default --output)
  by_service=$("${api[@]}" 'jsonpath={.spec.clusterIP}:{.spec.ports[0].port}' get service kubernetes)
  direct=$("${api[@]}" 'jsonpath={.endpoints[0].addresses[0]}:{.ports[0].port}' get endpointslice kubernetes)
  closed+=(kubernetes.default.svc:443 "$by_service" "$direct")
fi

kubectl=(kubectl --namespace exec-system)
# shellcheck disable=SC2119
make_venv
for secret in exec-service object-store; do
  # shellcheck disable=SC2016
  settings=$("${kubectl[@]}" get secret $secret --output \
    'go-template={{range $name, $value := .data}}{{$name}}={{base64decode $value}}{{"\n"}}{{end}}')
  while IFS= read -r setting; do export "${setting?}"; done <<<"$settings"
done

free_port() { python -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'; }

# forward SERVICE LOCAL_PORT:PORT. A forward ends with its Pod, so it is made again.
forward() {
  trap 'kill $! 2>/dev/null; exit' TERM
  while :; do
    "${kubectl[@]}" port-forward "service/$1" "$2" >/dev/null 2>&1 &
    wait $! || sleep 0.3
  done
}

trap stop_jobs EXIT
port=$(free_port)
forward exec-service "$port:9020" &
export EXECUTION_SERVICE_URL=http://127.0.0.1:$port STORAGE_BACKEND=s3 STORAGE_S3_FORCE_PATH_STYLE=true
if [ -z "$STORAGE_S3_ENDPOINT" ]; then
  port=$(free_port)
  forward minio "$port:9000" &
  export STORAGE_S3_ENDPOINT=http://127.0.0.1:$port
fi

python "$HERE/isolation.py" "${closed[@]}"
python "$HERE/../smoke_test.py" "${kubectl[*]} delete pod --selector app.kubernetes.io/name=exec-service &&
  ${kubectl[*]} rollout status deployment/exec-service --timeout=5m"
