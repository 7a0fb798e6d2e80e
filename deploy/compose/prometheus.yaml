global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: quantd
    static_configs:
      - targets: ["quantd:9464"]
