apiVersion: k3d.io/v1alpha5
kind: Simple
metadata: {name: exec-service}
servers: 1
options:
  k3s:
    extraArgs:
      - {arg: --disable=traefik, nodeFilters: ["server:*"]}
