apiVersion: apps/v1
kind: Deployment
metadata:
  name: admission
spec:
  template:
    spec:
      containers:
        - name: admission
          env:
            - {name: ADMISSION_TLS_CERT, value: /etc/admission/tls/tls.crt}
            - {name: ADMISSION_TLS_KEY, value: /etc/admission/tls/tls.key}
            - {name: ADMISSION_TLS_CLIENT_CA, value: /etc/admission/tls/ca.crt}
          volumeMounts:
            - {name: tls, mountPath: /etc/admission/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: admission-tls}
