# The sampler as the pod's second container. The cpu and gpu overlays include it.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: sidecar.yaml
