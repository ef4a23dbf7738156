apiVersion: 1
providers:
  - name: gradwire
    type: file
    options:
      path: /etc/grafana/dashboards
