# up.sh copies this to minio-secret.yaml, with a random value for each mark. The Gateway needs it too.
apiVersion: v1
kind: Secret
metadata: {name: object-store, namespace: exec-system}
stringData:
  # Empty, it is the MinIO of these manifests.
  STORAGE_S3_ENDPOINT: ""
  STORAGE_S3_BUCKET: exec-service
  STORAGE_S3_REGION: us-east-1
  STORAGE_S3_ACCESS_KEY: "<random>"
  STORAGE_S3_SECRET_KEY: "<random>"
  STORAGE_S3_ARTIFACT_PREFIX: jobs/
