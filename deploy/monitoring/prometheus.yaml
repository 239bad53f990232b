# Scrape one address for each cluster: every router gives the whole cluster's figures.
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: warmpod
    scrape_interval: 15s
    honor_labels: true  # or a target's own `pod` label would rename ours to `exported_pod`
    authorization: {credentials_file: view-key}  # a file that holds WARMPOD_VIEW_KEY
    static_configs:
      - targets: ["127.0.0.1:8000"]
