# The service may create Pods only among the sandboxes, where none of its secrets can be mounted.
apiVersion: v1
kind: Namespace
metadata:
  name: exec-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: Namespace
metadata:
  name: exec-sandboxes
  labels:
    pod-security.kubernetes.io/enforce: restricted
