"""Steps and batches in; Prometheus families, traces and tables out."""
