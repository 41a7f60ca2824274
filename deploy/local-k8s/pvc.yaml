# The database. SQLite needs a block device or a local disk, not a network file system.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: exec-service, namespace: exec-system}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 5Gi}}
