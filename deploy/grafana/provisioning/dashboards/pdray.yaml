apiVersion: 1
providers:
  - name: pdray
    type: file
    options:
      path: /etc/grafana/dashboards
