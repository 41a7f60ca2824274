# A claim belongs to one namespace, so the one shared volume is declared twice.
# A hostPath serves a single node. For several, put the same NFS or CSI source in both.
apiVersion: v1
kind: PersistentVolume
metadata: {name: exec-system-workdirs}
spec:
  accessModes: [ReadWriteMany]
  capacity: {storage: 100Gi}
  claimRef: {name: workdirs, namespace: exec-system}
  hostPath: {path: /var/lib/exec-workdirs, type: DirectoryOrCreate}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: workdirs, namespace: exec-system}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 100Gi}}
  storageClassName: ""
  volumeName: exec-system-workdirs
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: exec-sandboxes-workdirs}
spec:
  accessModes: [ReadWriteMany]
  capacity: {storage: 100Gi}
  claimRef: {name: workdirs, namespace: exec-sandboxes}
  hostPath: {path: /var/lib/exec-workdirs, type: DirectoryOrCreate}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: workdirs, namespace: exec-sandboxes}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 100Gi}}
  storageClassName: ""
  volumeName: exec-sandboxes-workdirs
