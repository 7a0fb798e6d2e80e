# quantd on the CPU, with Prometheus and Grafana. Add compose.gpu.yaml for GPUs. Every port is
# published on the loopback interface alone, which is why nothing asks for credentials.
name: quantd

x-hardened: &hardened
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  quantd:
    <<: *hardened
    build: ../..
    image: quantd
    command: [--store, /var/lib/quantd, --allow-unauthenticated]
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:9464:9464"]
    volumes: ["store:/var/lib/quantd"]
    stop_grace_period: 30s

  prometheus:
    <<: *hardened
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/quantd/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus

  grafana:
    <<: *hardened
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/quantd.json
    tmpfs: [/tmp]
    volumes:
      - ./grafana-datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/quantd.yaml:ro
      - ../helm/quantd/files/dashboard.json:/etc/grafana/dashboards/quantd.json:ro
      - grafana:/var/lib/grafana

volumes:
  store:
  prometheus:
  grafana:
