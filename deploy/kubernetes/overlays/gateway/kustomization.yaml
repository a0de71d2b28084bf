# Envoy and a guard, before an engine that is already running.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../guard
  - ../../../envoy
  - envoy.yaml
  - engine-fence.yaml
configMapGenerator:
  - name: admission-policy
    behavior: replace
    files: [policy.yaml]
    options: {disableNameSuffixHash: true}
  - name: admission-gateway-settings
    literals:
      - LISTEN=0.0.0.0:8080
      - GUARD=admission.admission.svc.cluster.local:50051
      - ENGINE=vllm.default.svc.cluster.local:8000
patches:
  # The guard's NetworkPolicy asks for this label.
  - patch: |
      apiVersion: v1
      kind: Namespace
      metadata: {name: admission, labels: {admission-gateway: "true"}}
# A plain `namespace:` would also move the fence, away from the engine.
transformers:
  - |
    apiVersion: builtin
    kind: NamespaceTransformer
    metadata: {name: own-namespace, namespace: admission}
    unsetOnly: true
