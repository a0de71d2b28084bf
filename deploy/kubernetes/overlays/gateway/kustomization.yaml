# Envoy and a guard, before engines that are already running.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../guard
  - ../../../envoy
  - envoy.yaml
  - app-vllm-fence.yaml
  - engines-fence.yaml
configMapGenerator:
  - name: admission-policy
    behavior: replace
    files: [policy.yaml]
    options: {disableNameSuffixHash: true}
  - name: admission-settings
    behavior: merge
    literals:
      # The guard asks each engine's `url` for its model.
      - ADMISSION_MODEL=
      - ADMISSION_REQUEST_LOG=-
  - name: admission-gateway-settings
    literals:
      - LISTEN=0.0.0.0:8080
      - GUARD=admission.admission.svc.cluster.local:50051
      # Only for a policy that gives its engine no `url`.
      - ENGINE=vllm.default.svc.cluster.local:8000
patches:
  - {path: keys.yaml, target: {kind: Deployment, name: admission}}
  - target: {kind: NetworkPolicy, name: admission-engines}
    patch: '[{"op": "add", "path": "/metadata/namespace", "value": "default"}]'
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
