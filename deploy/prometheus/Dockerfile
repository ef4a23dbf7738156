# The settings are copied, since a mounted file may be unreadable under SELinux or a strict umask.
ARG BASE_IMAGE=prom/prometheus:v3.5.0
FROM ${BASE_IMAGE}
COPY --chown=65534:65534 prometheus.yml prometheus.token.yml rules.yml /etc/prometheus/
