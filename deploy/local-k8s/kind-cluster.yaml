apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
name: exec-service
nodes:
  - role: control-plane
