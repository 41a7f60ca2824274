# Secrets are in /etc/exec-service/env. docs/configuration.md lists every key.
storage:
  dsn: sqlite:////var/lib/exec-service/exec_service.db

object_storage:
  endpoint: ${STORAGE_S3_ENDPOINT}
  bucket: ${STORAGE_S3_BUCKET}
  access_key: ${STORAGE_S3_ACCESS_KEY}
  secret_key: ${STORAGE_S3_SECRET_KEY}

local:
  runtime_root: /var/lib/exec-service/sandboxes
