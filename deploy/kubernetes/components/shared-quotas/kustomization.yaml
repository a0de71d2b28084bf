# One Valkey for all replicas. It saves nothing: losing it only refills every bucket.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - valkey.yaml
configMapGenerator:
  - name: admission-settings
    behavior: merge
    literals:
      - ADMISSION_QUOTA_STORE=redis://admission-quotas:6379
