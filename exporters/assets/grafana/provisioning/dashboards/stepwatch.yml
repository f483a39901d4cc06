apiVersion: 1

providers:
  - name: stepwatch
    folder: stepwatch
    type: file
    options:
      path: "@ASSETS@/grafana/dashboards"
