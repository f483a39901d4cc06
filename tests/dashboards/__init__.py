"""The source of exporters/assets/grafana/dashboards."""
