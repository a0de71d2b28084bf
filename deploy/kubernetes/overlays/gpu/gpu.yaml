apiVersion: apps/v1
kind: Deployment
metadata:
  name: admission
spec:
  # A surge pod would wait for ever where no GPU is spare.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      initContainers:
        - name: sampler
          env:
            # Named, so that a missing driver is an error and not a slow CPU.
            - {name: ADMISSION_DEVICE, value: cuda}
            # GKE mounts the driver here, and tells the loader nothing.
            - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            # The weights pass through host memory. Raise this for a larger model.
            limits: {memory: 24Gi, nvidia.com/gpu: 1}
