#!/usr/bin/env bash
# run-minio.sh [start|stop]: MinIO on loopback, in the background, with the bucket made.
set -euo pipefail
# shellcheck source=deploy/local-standalone/common.sh
. "$(dirname "$0")/common.sh"

# The credentials go in on standard input, where other users cannot read them.
s3() {
  printf 'user = "%s:%s"\n' "$STORAGE_S3_ACCESS_KEY" "$STORAGE_S3_SECRET_KEY" |
    curl --config - --silent --fail --noproxy '*' --aws-sigv4 "aws:amz:$STORAGE_S3_REGION:s3" \
      --header 'x-amz-content-sha256: UNSIGNED-PAYLOAD' "$@" "$STORAGE_S3_ENDPOINT/$STORAGE_S3_BUCKET"
}
make_bucket() { s3 --head || s3 --request PUT; }

case ${1:-start} in
start)
  install_programs curl=curl
  install_minio
  load_settings
  export MINIO_ROOT_USER=$STORAGE_S3_ACCESS_KEY MINIO_ROOT_PASSWORD=$STORAGE_S3_SECRET_KEY
  export MINIO_UPDATE=off MINIO_CALLHOME_ENABLE=off MINIO_BROWSER=off
  start minio minio server --certs-dir minio-certs \
    --address "127.0.0.1:$(port_of "$STORAGE_S3_ENDPOINT")" "$EXEC_STATE_DIR/minio"
  wait_for minio make_bucket
  say "MinIO serves the bucket $STORAGE_S3_BUCKET at $STORAGE_S3_ENDPOINT"
  ;;
stop) stop minio ;;
*) die "usage: $0 [start|stop]" ;;
esac
