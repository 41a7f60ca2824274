# A backstop. Keep it above kubernetes.max_global_envs, since Pods that are ending still count.
apiVersion: v1
kind: ResourceQuota
metadata: {name: exec-sandboxes, namespace: exec-sandboxes}
spec:
  hard:
    pods: "30"
    requests.cpu: "40"
    requests.memory: 80Gi
    limits.cpu: "40"
    limits.memory: 80Gi
    persistentvolumeclaims: "0"
