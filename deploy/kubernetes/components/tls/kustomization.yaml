# Mutual TLS on the gRPC port, from the Secret admission-tls: tls.crt, tls.key and ca.crt.
# The gateway overlay's Envoy shows the same certificate to the guard and to its clients.
# Probes and metrics stay on their own plain port.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: certificates.yaml
  # With a target, a patch may match nothing, as in the overlays that have no Envoy.
  - {path: envoy.yaml, target: {kind: Deployment, name: admission-gateway}}
  - target: {kind: Service, name: admission}
    patch: '[{"op": "remove", "path": "/spec/ports/0/appProtocol"}]'
