apiVersion: apps/v1
kind: Deployment
metadata:
  name: genq-exporter
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: genq-exporter}
  template:
    metadata:
      labels: {app.kubernetes.io/name: genq-exporter, genq-redis-client: "true"}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9700"}
    spec:
      enableServiceLinks: false  # Their variables, such as GENQ_METRICS_PORT, would be read as settings.
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: exporter
          image: genq-client
          args: [metrics, --metrics-host=0.0.0.0, --metrics-port=9700]
          envFrom:
            - configMapRef: {name: genq}
          env:
            - name: GENQ_REDIS_URL
              valueFrom:
                secretKeyRef: {name: genq, key: redis-url}
          ports: [{name: metrics, containerPort: 9700}]
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: genq-exporter
spec:
  selector: {app.kubernetes.io/name: genq-exporter}
  ports: [{name: metrics, port: 9700, targetPort: metrics}]
