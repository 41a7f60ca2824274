# For development: DNS and public addresses.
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
        - ipBlock:
            cidr: 0.0.0.0/0
            # Add your Pod, Service and node ranges, and the API server's address, if they are public.
            except:
              - 10.0.0.0/8 # with the Pods and Services of kind and k3d
              - 172.16.0.0/12 # with their nodes
              - 192.168.0.0/16
              - 100.64.0.0/10
              - 169.254.0.0/16
              - 169.254.169.254/32 # clouds' metadata, named in case the line above is narrowed
              - 168.63.129.16/32 # Azure's host agent
