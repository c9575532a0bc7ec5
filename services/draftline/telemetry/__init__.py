"""Logs, OpenTelemetry and Prometheus: what every service needs of them. Each service defines its own signals."""
