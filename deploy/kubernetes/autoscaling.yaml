# Needs KEDA 2.17 or later, which reads the exporter itself: no Prometheus server is involved.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: genq-worker
spec:
  scaleTargetRef:
    name: genq-worker
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 5
  cooldownPeriod: 300  # Seconds with no job before the last worker is removed.
  # There is no `fallback`. While the exporter or Redis is down, the trigger fails and the fleet keeps its size.
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:  # A worker is slow to start, and removing one loses its prefix cache.
          stabilizationWindowSeconds: 300
          policies: [{type: Pods, value: 1, periodSeconds: 60}]
  triggers:
    - type: metrics-api
      metricType: AverageValue
      metadata:
        url: http://genq-exporter.NAMESPACE.svc:9700/metrics
        format: prometheus
        # Queued plus running. The queue alone is empty whenever the workers keep up, which would scale them away.
        valueLocation: genq_backlog_jobs{model="MODEL"}
        targetValue: "64"  # Jobs for each worker. Keep it at or below --max-jobs.
        activationTargetValue: "0"  # One job starts the first worker.
