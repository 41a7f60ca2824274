# For production: DNS, and only the addresses that you list. Rules by name need Cilium or Calico.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: exec-sandboxes, namespace: exec-sandboxes}
spec:
  podSelector: {}
  # With no rule for ingress, no other Pod can call a sandbox. Exec does not use the Pod's network.
  policyTypes: [Ingress, Egress]
  egress:
    - to:
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}
          podSelector: {matchLabels: {k8s-app: kube-dns}}
      ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
    - to:
        # A range kept for examples. Put your package mirror and model providers in its place.
        - ipBlock: {cidr: 192.0.2.0/24}
      ports:
        - {protocol: TCP, port: 443}
