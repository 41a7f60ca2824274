#!/usr/bin/env bash
# up.sh kind|k3d: builds the images, makes a local cluster with them, and deploys the service.
# up.sh current: only deploys, to kubectl's current cluster, which must be able to get the images.
# EXEC_MANIFESTS names your own copy of this folder.
set -euo pipefail
HERE=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=scripts/setup.sh
. "$HERE/../../scripts/setup.sh"

MANIFESTS=${EXEC_MANIFESTS:-$HERE}
NAME=exec-service
tool=${1:-}
[[ $tool =~ ^(kind|k3d|current)$ ]] || die "usage: $0 kind|k3d|current"
command -v kubectl >/dev/null || die "install kubectl, then try again"
kubectl=(kubectl)

make_cluster() {
  command -v "$tool" >/dev/null || die "install $tool, then try again"
  if [ "$tool" = kind ]; then
    kind get clusters | grep -x "$NAME" >/dev/null || kind create cluster --config "$MANIFESTS/kind-cluster.yaml"
  else
    k3d cluster get "$NAME" >/dev/null 2>&1 || k3d cluster create --config "$MANIFESTS/k3d-cluster.yaml"
  fi
  kubectl+=(--context "$tool-$NAME")
}

load_images() {
  local image
  scratch=$(mktemp -d)
  trap 'rm -r "$scratch"' EXIT
  for image in python daemon minio; do
    "$ROOT/scripts/build-image" "$image"
    "${PODMAN[@]}" save --quiet "localhost/exec-service-$image" >"$scratch/image.tar"
    if [ "$tool" = kind ]; then
      kind load image-archive --name "$NAME" "$scratch/image.tar"
    else
      k3d image import --cluster "$NAME" "$scratch/image.tar"
    fi
  done
}

make_secret() {
  local line
  [ ! -e "$MANIFESTS/$1.yaml" ] || return 0
  umask 077
  while IFS= read -r line; do
    echo "${line/<random>/$(od -An -N20 -tx1 /dev/urandom | tr -d ' \n')}"
  done <"$MANIFESTS/$1.example.yaml" >"$MANIFESTS/$1.yaml"
}

if [ "$tool" != current ]; then
  make_cluster
  load_images
fi
make_secret secret
make_secret minio-secret
"${kubectl[@]}" apply --kustomize "$MANIFESTS"
"${kubectl[@]}" --namespace exec-system rollout status deployment --timeout=8m
say "The service is up. Try it with $HERE/smoke-test.sh"
