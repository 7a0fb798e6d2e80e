apiVersion: 1
providers:
  - name: quantd
    options: {path: /etc/grafana/dashboards}
