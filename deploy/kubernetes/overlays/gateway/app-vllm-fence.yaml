# Keeps clients from calling the engine directly. Its namespace and selector are the engine's.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: admission-engine
  namespace: default
spec:
  podSelector:
    matchLabels: {app: vllm}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: admission}
          podSelector:
            matchExpressions:
              # The guard reads the engine's metrics.
              - {key: app.kubernetes.io/name, operator: In, values: [admission-gateway, admission]}
