# Fences every pod of one namespace that has this label, whichever model it serves. For engines
# outside `default`:  kubectl apply --namespace THEIRS -f engines-fence.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: admission-engines
spec:
  podSelector:
    matchLabels: {admission-engine: "true"}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: admission}
          podSelector:
            matchExpressions:
              # The guard reads each replica's health, models and metrics.
              - {key: app.kubernetes.io/name, operator: In, values: [admission-gateway, admission]}
        # An engine's pods talk to each other where it spans nodes or transfers its cache.
        - podSelector:
            matchLabels: {admission-engine: "true"}
