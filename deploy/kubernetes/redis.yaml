apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: genq-redis
spec:
  serviceName: genq-redis
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: genq-redis}
  template:
    metadata:
      labels: {app.kubernetes.io/name: genq-redis}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:7
          # compose.yaml explains these settings.
          args: [
            redis-server, --requirepass, $(REDISCLI_AUTH),
            --appendonly, "yes", --save, "", --appendfsync, everysec,
            --maxmemory, 1gb, --maxmemory-policy, noeviction,
          ]
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: genq, key: redis-password}
          ports: [{name: redis, containerPort: 6379}]
          readinessProbe:
            exec:
              command: [sh, -c, "redis-cli ping | grep -q PONG"]
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:  # Not a ping, which fails for as long as the log is being loaded.
            tcpSocket: {port: redis}
          resources:  # Rewriting the append-only file can double Redis's memory.
            requests: {cpu: 500m, memory: 2560Mi}
            limits: {memory: 2560Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: genq-redis
spec:
  selector: {app.kubernetes.io/name: genq-redis}
  ports: [{name: redis, port: 6379, targetPort: redis}]
---
# Whoever reaches Redis can read every prompt. Give your own producers in this namespace the label below.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: genq-redis
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: genq-redis}
  ingress:
    - from:
        - podSelector:
            matchLabels: {genq-redis-client: "true"}
      ports: [{port: 6379}]
