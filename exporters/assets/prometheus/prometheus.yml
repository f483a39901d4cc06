# A complete config. To extend your own, copy the rule_files entries and the job.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - recording.rules.yml
  - alerts.rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  # StepwatchDown expects this job name.
  - job_name: stepwatch
    static_configs:
      - targets: ["127.0.0.1:19817"] # one for each training host
