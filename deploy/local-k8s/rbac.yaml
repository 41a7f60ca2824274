apiVersion: v1
kind: ServiceAccount
metadata: {name: exec-service, namespace: exec-system}
---
# Sandboxes run as this. It has no rights, and they get no token.
apiVersion: v1
kind: ServiceAccount
metadata: {name: exec-sandbox, namespace: exec-sandboxes}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: exec-service, namespace: exec-sandboxes}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, delete, get, list, watch]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [create, get]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  # The rest is for checking that the namespace is prepared.
  - {apiGroups: [""], resources: [namespaces, serviceaccounts], verbs: [get]}
  - {apiGroups: [""], resources: [limitranges, resourcequotas], verbs: [list]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: exec-service, namespace: exec-sandboxes}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: exec-service}
subjects:
  - {kind: ServiceAccount, name: exec-service, namespace: exec-system}
