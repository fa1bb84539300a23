groups:
  - name: genq
    rules:
      - alert: GenqBacklogUnknown
        expr: absent(genq_omitted_models)  # Every successful scrape of the exporter has this metric.
        for: 2m
        annotations:
          summary: Redis or the exporter is down.

      - alert: GenqNoWorker
        expr: genq_backlog_jobs > 0 and genq_workers == 0
        for: 15m  # This is longer than a fleet takes to start from zero.
        annotations:
          summary: "{{ $labels.model }} has jobs and no worker."

      - alert: GenqQueueIsSlow
        expr: genq_oldest_wait_seconds{priority!="low"} > 60 and ignoring (priority) genq_workers > 0
        for: 10m
        annotations:
          summary: "Jobs for {{ $labels.model }} wait over a minute for a worker."

      - alert: GenqWorkersAreDying
        expr: sum by (model) (increase(genq_worker_recoveries_total[15m])) > 0
        annotations:
          summary: "A worker for {{ $labels.model }} died or hung while it held jobs."

      - alert: GenqCacheIsTooSmall
        expr: rate(genq_worker_preemptions_total[10m]) > 1
        for: 10m
        annotations:
          summary: "{{ $labels.instance }} keeps preempting jobs, and computing their prompts again."
