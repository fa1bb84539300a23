apiVersion: apps/v1
kind: Deployment
metadata:
  name: genq-gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: genq-gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: genq-gateway, genq-redis-client: "true"}
    spec:
      terminationGracePeriodSeconds: 35  # The sleep below, --grace, and 5 seconds to spare.
      enableServiceLinks: false  # Their variables, such as GENQ_METRICS_PORT, would be read as settings.
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: genq-client
          args: [gateway, --host=0.0.0.0, --port=8000, --grace=25]
          envFrom:
            - configMapRef: {name: genq}
          env:
            - name: GENQ_REDIS_URL
              valueFrom:
                secretKeyRef: {name: genq, key: redis-url}
            - name: GENQ_API_KEY
              valueFrom:
                secretKeyRef: {name: genq, key: api-key}
          ports: [{name: http, containerPort: 8000}]
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:  # Requests keep coming until every node has heard that the pod is going.
              exec:
                command: [sleep, "5"]
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: genq-gateway
spec:
  selector: {app.kubernetes.io/name: genq-gateway}
  ports: [{name: http, port: 8000, targetPort: http}]
