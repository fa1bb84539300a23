apiVersion: apps/v1
kind: Deployment
metadata:
  name: genq-worker
spec:
  # It has no `replicas`: KEDA sets that, and applying this again must not undo it.
  progressDeadlineSeconds: 3900
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # There may be no spare card. Jobs wait in the queue.
  selector:
    matchLabels: {app.kubernetes.io/name: genq-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: genq-worker, genq-redis-client: "true"}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9700"}
    spec:
      terminationGracePeriodSeconds: 30  # GENQ_GRACE, plus 3 seconds to hand back unfinished jobs, plus 2 to spare.
      enableServiceLinks: false  # Their variables, such as GENQ_METRICS_PORT, would be read as settings.
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001  # Most drivers skip this for a ReadWriteMany volume, hence the init container.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      initContainers:
        # A new volume belongs to root. If the storage forbids chown, its own permissions may still be enough.
        - name: own-cache
          image: genq-cuda
          command: [sh, -c, 'chown 10001:10001 /cache || echo "The storage keeps its own permissions for /cache."']
          resources:
            requests: {cpu: 10m, memory: 16Mi}
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
      containers:
        - name: worker
          image: genq-cuda
          args: [worker, --metrics-host=0.0.0.0, --metrics-port=9700]
          envFrom:
            - configMapRef: {name: genq}
          env:
            - name: GENQ_REDIS_URL
              valueFrom:
                secretKeyRef: {name: genq, key: redis-url}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: genq, key: hf-token, optional: true}
          ports: [{name: metrics, containerPort: 9700}]
          # The health checks take 4 seconds to report a stuck event loop, so each probe waits for 5.
          startupProbe:  # An hour to download and load the model.
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "2", memory: 20Gi, nvidia.com/gpu: 1}  # Enough memory to map the weight files.
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: genq-cache}
        - name: tmp
          emptyDir: {}
---
# Models and compiled kernels, so that a start from zero downloads nothing.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: genq-cache
spec:
  accessModes: [ReadWriteMany]  # Name a storageClassName that offers this, if the default does not.
  resources:
    requests: {storage: 100Gi}
