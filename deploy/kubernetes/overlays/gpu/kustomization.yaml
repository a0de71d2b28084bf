apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: admission
resources:
  - ../../base
components:
  - ../../components/sampler
patches:
  - path: gpu.yaml
