# Keeps the sandboxes' image on every node. Add a container for each further allowed image.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: exec-prepull, namespace: exec-system}
spec:
  selector: {matchLabels: {app.kubernetes.io/name: exec-prepull}}
  template:
    metadata: {labels: {app.kubernetes.io/name: exec-prepull}}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 0
      tolerations: [{operator: Exists}]
      securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: python
          image: localhost/exec-service-python
          imagePullPolicy: IfNotPresent
          command: [python3, -S, -c, "import signal; signal.pause()"]
          resources: {requests: {cpu: 1m, memory: 16Mi}, limits: {cpu: 100m, memory: 32Mi}}
          securityContext:
            {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
