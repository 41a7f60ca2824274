# Each workdir has a user of its own, so the daemon needs root's say over files, and only that.
apiVersion: apps/v1
kind: Deployment
metadata: {name: exec-service, namespace: exec-system}
spec:
  template:
    spec:
      # With an fsGroup, the kubelet would change the group and mode of every user's files.
      securityContext: {runAsNonRoot: false, runAsUser: 0, fsGroup: null, fsGroupChangePolicy: null}
      containers:
        - name: exec-service
          env:
            - {name: WORKDIRS_ROOT, value: /workdirs}
          securityContext:
            capabilities: {add: [CHOWN, DAC_OVERRIDE, FOWNER]}
          volumeMounts:
            - {name: workdirs, mountPath: /workdirs}
      volumes:
        - {name: workdirs, persistentVolumeClaim: {claimName: workdirs}}
