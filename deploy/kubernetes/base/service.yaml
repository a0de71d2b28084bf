# Headless, so that a gateway balances calls and not connections. The server ends each
# connection after two minutes, which makes gRPC clients look for new replicas.
apiVersion: v1
kind: Service
metadata:
  name: admission
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: admission}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
