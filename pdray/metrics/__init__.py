"""The catalogue of metrics, and their way from each process to Prometheus."""
