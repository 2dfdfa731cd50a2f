# Only the cluster's own pods reach Ray, JAX's coordinator and the collectives.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: meshwright-private
spec:
  podSelector:
    matchLabels: {ray.io/cluster: meshwright}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: meshwright}
---
# Anyone reaches the service, which asks for its token.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: meshwright-service
spec:
  podSelector:
    matchLabels: {ray.io/cluster: meshwright, ray.io/node-type: head}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {protocol: TCP, port: 7450}
        - {protocol: TCP, port: 7451}
