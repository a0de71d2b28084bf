# Prometheus for a service on the same machine, with the alerts.
global: {scrape_interval: 5s}
rule_files: [rules.yaml]
scrape_configs:
  - job_name: admission
    static_configs: [{targets: ["127.0.0.1:9464"]}]
