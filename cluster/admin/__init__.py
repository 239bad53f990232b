"""The router's own routes: status, metrics, explain, logs and the dashboard."""
