apiVersion: apps/v1
kind: Deployment
metadata: {name: minio, namespace: exec-system}
spec:
  strategy: {type: Recreate}
  selector: {matchLabels: {app.kubernetes.io/name: minio}}
  template:
    metadata: {labels: {app.kubernetes.io/name: minio}}
    spec:
      automountServiceAccountToken: false
      # MinIO would read the links' MINIO_ variables as its own.
      enableServiceLinks: false
      securityContext:
        {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: minio
          image: localhost/exec-service-minio
          imagePullPolicy: IfNotPresent
          # A folder at the top of its drive is a bucket.
          command: [sh, -c, 'mkdir -p "/data/$BUCKET" && exec minio server --address :9000 /data']
          env:
            - {name: HOME, value: /tmp}
            - {name: MINIO_UPDATE, value: "off"}
            - {name: MINIO_CALLHOME_ENABLE, value: "off"}
            - {name: MINIO_BROWSER, value: "off"}
            - {name: BUCKET, valueFrom: {secretKeyRef: {name: object-store, key: STORAGE_S3_BUCKET}}}
            - name: MINIO_ROOT_USER
              valueFrom: {secretKeyRef: {name: object-store, key: STORAGE_S3_ACCESS_KEY}}
            - name: MINIO_ROOT_PASSWORD
              valueFrom: {secretKeyRef: {name: object-store, key: STORAGE_S3_SECRET_KEY}}
          readinessProbe: {httpGet: {path: /minio/health/cluster, port: 9000}, periodSeconds: 2, timeoutSeconds: 5}
          resources: {requests: {cpu: 50m, memory: 256Mi}, limits: {memory: 1Gi}}
          securityContext:
            {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: minio}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: minio, namespace: exec-system}
spec:
  selector: {app.kubernetes.io/name: minio}
  ports: [{port: 9000}]
