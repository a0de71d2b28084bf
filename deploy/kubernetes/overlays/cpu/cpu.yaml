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
            # torch would start a thread for each of the node's cores.
            - {name: OMP_NUM_THREADS, value: "2"}
          resources:
            requests: {cpu: "2", memory: 6Gi}
            limits: {cpu: "2", memory: 6Gi}
