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
# Of the other pods, only the service reaches the relay.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: meshwright-relay
spec:
  podSelector:
    matchLabels: {ray.io/cluster: meshwright, ray.io/node-type: head}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: meshwright-service}
      ports:
        - {protocol: TCP, port: 7452}
---
# Anyone reaches the service, which asks for a token.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: meshwright-service
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: meshwright-service}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {protocol: TCP, port: 7450}
        - {protocol: TCP, port: 7451}
