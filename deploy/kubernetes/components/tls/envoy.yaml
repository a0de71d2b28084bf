apiVersion: apps/v1
kind: Deployment
metadata:
  name: admission-gateway
spec:
  template:
    spec:
      containers:
        - name: envoy
          env:
            - {name: TLS, value: /etc/gateway/tls}
          volumeMounts:
            - {name: tls, mountPath: /etc/gateway/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: admission-tls}
