# One host with Podman and MinIO. The two secrets come from EXECUTION_HMAC_SECRET and
# EXECUTION_ADMIN_TOKEN. docs/configuration.md lists every key.
backend_mode: local

server:
  host: 127.0.0.1
  port: ${EXEC_PORT:-9020}

storage:
  dsn: sqlite:///${EXEC_DATABASE_DIR}/exec_service.db

object_storage:
  backend: s3
  endpoint: ${EXEC_OBJECT_STORAGE_ENDPOINT}
  bucket: ${EXEC_OBJECT_STORAGE_BUCKET}
  region: ${EXEC_OBJECT_STORAGE_REGION}
  access_key: ${EXEC_OBJECT_STORAGE_ACCESS_KEY}
  secret_key: ${EXEC_OBJECT_STORAGE_SECRET_KEY}
  force_path_style: true
  artifact_prefix: jobs/

local:
  runtime: podman
  podman_socket: ${EXEC_PODMAN_SOCKET}
  runtime_root: ${EXEC_STATE_DIR}/sandboxes
  max_envs_per_user: 3
  max_global_envs: 20
  default_egress_policy: allow
  # Without root, only the agent's watchdog holds a sandbox to its disk quota. Rootless Podman on
  # cgroup v1 does not enforce cpu and memory either; add them to run there.
  accept_unenforced_limits: [disk]

resource_classes:
  small: {cpu: 1, memory: 2Gi, processes: 512, disk: 10Gi}
  medium: {cpu: 2, memory: 4Gi, processes: 1024, disk: 20Gi}
  large: {cpu: 4, memory: 8Gi, processes: 2048, disk: 40Gi}

warm_pools:
  pools:
    - {resource_class: small, image: default, min_idle: 1}
