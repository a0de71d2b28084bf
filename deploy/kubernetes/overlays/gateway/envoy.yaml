apiVersion: apps/v1
kind: Deployment
metadata:
  name: admission-gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: admission-gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: admission-gateway, admission-gateway: "true"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # As long as a guard's. A pod leaves as soon as its last reply has ended.
      terminationGracePeriodSeconds: 1825
      securityContext:
        runAsNonRoot: true
        runAsUser: 101
        fsGroup: 101
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: admission-gateway}
      containers:
        - name: envoy
          image: envoyproxy/envoy:v1.40.2
          command: [sh, /etc/gateway/files/start.sh]
          args:
            - --concurrency
            - "2"
            - --log-format
            - '{"time":"%Y-%m-%dT%T.%e%z","level":"%l","logger":"%n","message":"%j"}'
          envFrom:
            - configMapRef: {name: admission-gateway-settings}
          env:
            - {name: GUARD_HAS_KEYS, value: "1"}
          ports:
            - {name: http, containerPort: 8080}
          # Envoy listens once it has resolved and health-checked its guards.
          readinessProbe:
            tcpSocket: {port: http}
            periodSeconds: 2
          lifecycle:
            preStop:
              exec: {command: [sh, /etc/gateway/files/drain.sh]}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            # It holds each waiting request's body, and a copy on its way to the guard.
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: files, mountPath: /etc/gateway/files, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: files
          configMap: {name: admission-gateway-files}
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 64Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: admission-gateway
spec:
  selector: {app.kubernetes.io/name: admission-gateway}
  ports:
    - {name: api, port: 8080, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: admission-gateway
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: admission-gateway}
