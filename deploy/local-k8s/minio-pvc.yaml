apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: minio, namespace: exec-system}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 20Gi}}
