# The guard checks the API keys, and follows their Secret without a restart.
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
            - {name: ADMISSION_KEYS, value: /etc/admission/keys}
            - name: ADMISSION_CACHE_SECRET
              valueFrom:
                secretKeyRef: {name: admission-cache-secret, key: secret, optional: true}
          volumeMounts:
            - {name: keys, mountPath: /etc/admission/keys, readOnly: true}
      volumes:
        - name: keys
          secret: {secretName: admission-api-keys}
