# Mutual TLS on the gRPC port, from the Secret admission-tls: tls.crt, tls.key and ca.crt.
# Probes and metrics stay on their own plain port.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: certificates.yaml
  - target: {kind: Service, name: admission}
    patch: '[{"op": "remove", "path": "/spec/ports/0/appProtocol"}]'
