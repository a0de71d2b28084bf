apiVersion: apps/v1
kind: Deployment
metadata:
  name: admission
spec:
  template:
    spec:
      initContainers:
        - name: sampler
          env:
            - {name: ADMISSION_DEVICE, value: cpu}
          resources:
            requests: {cpu: "2", memory: 6Gi}
            limits: {cpu: "2", memory: 6Gi}
