# For a coordinator with `--monitor 127.0.0.1:7469` and a worker with `--monitor 127.0.0.1:7470`.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: kshot-coordinator
    static_configs: [{targets: ["127.0.0.1:7469"]}]
  - job_name: kshot-worker
    static_configs: [{targets: ["127.0.0.1:7470"]}]
