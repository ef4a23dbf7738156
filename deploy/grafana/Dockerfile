# The settings are copied, since a mounted file may be unreadable under SELinux or a strict umask.
ARG BASE_IMAGE=grafana/grafana:12.1.1
FROM ${BASE_IMAGE}
COPY --chown=472:0 datasources.yml /etc/grafana/provisioning/datasources/gradwire.yml
COPY --chown=472:0 providers.yml /etc/grafana/provisioning/dashboards/gradwire.yml
COPY --chown=472:0 dashboards /etc/grafana/dashboards
