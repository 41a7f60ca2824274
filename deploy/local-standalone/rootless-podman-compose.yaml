# The service itself in a rootless container, beside its sandboxes. See README.md.
services:
  exec-service:
    image: localhost/k8s-exec-service-mcp:dev
    restart: unless-stopped
    network_mode: host
    # The daemon knows each sandbox by the host's id of its first process.
    pid: host
    userns_mode: keep-id
    user: "${EXEC_UID}"
    cap_drop: [ALL]
    env_file: [../../.env.local]
    environment:
      EXEC_STATE_DIR: ${EXEC_STATE_DIR}
      EXEC_DATABASE_DIR: /var/lib/exec-service
      EXEC_PODMAN_SOCKET: /run/podman.sock
    volumes:
      - database:/var/lib/exec-service:U
      - ./config.local.yaml:/etc/exec-service/config.yaml:ro
      - ${XDG_RUNTIME_DIR}/podman/podman.sock:/run/podman.sock
      # Podman is given these paths, so they must be the same inside and out.
      - ${EXEC_STATE_DIR}/sandboxes:${EXEC_STATE_DIR}/sandboxes

volumes:
  database:

x-podman:
  in_pod: false
