"""The series as Prometheus metrics."""
