# Live workdirs. Switch them on with `components: [workdirs]` in the kustomization above.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [volume.yaml]
patches:
  - path: daemon.yaml
  - patch: |
      {apiVersion: v1, kind: Namespace, metadata: {name: exec-system, labels: {pod-security.kubernetes.io/enforce: baseline}}}
  - patch: |
      {apiVersion: v1, kind: ResourceQuota, metadata: {name: exec-sandboxes, namespace: exec-sandboxes}, spec: {hard: {persistentvolumeclaims: "1"}}}
