# More guards would not shorten the queue for an engine, so a guard scales on its CPU.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components:
  - ../autoscaling
patches:
  - target: {kind: HorizontalPodAutoscaler}
    patch: |
      - op: replace
        path: /spec/metrics/0
        value:
          type: Resource
          resource:
            name: cpu
            target: {type: AverageValue, averageValue: 500m}
