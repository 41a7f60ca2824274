# up.sh copies this to secret.yaml, with a random value for each mark. The Gateway needs both.
apiVersion: v1
kind: Secret
metadata: {name: exec-service, namespace: exec-system}
stringData:
  EXECUTION_HMAC_SECRET: "<random>"
  EXECUTION_ADMIN_TOKEN: "<random>"
