apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: admission
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: admission}
