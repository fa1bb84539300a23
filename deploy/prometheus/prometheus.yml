# For compose.yaml's `prometheus` profile.
global:
  scrape_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: genq-exporter
    static_configs:
      - targets: ["exporter:9700"]

  - job_name: genq-worker
    dns_sd_configs:  # The name `worker` resolves to one address for each replica.
      - {names: [worker], type: A, port: 9700}
