# The least that the alerts and the dashboards need. The alerts know the two jobs by these names.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: dz-recorder
    static_configs:
      - targets: ["127.0.0.1:9100"]
  - job_name: dz-loader
    static_configs:
      - targets: ["127.0.0.1:9101"]
