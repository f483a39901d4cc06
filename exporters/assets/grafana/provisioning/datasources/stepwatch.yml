# Leave this file out if Grafana already knows the Prometheus that scrapes stepwatch.
apiVersion: 1

datasources:
  - name: stepwatch
    uid: stepwatch-prometheus
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    jsonData:
      timeInterval: 15s # the scrape interval
