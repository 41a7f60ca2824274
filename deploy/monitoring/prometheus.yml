global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

# Without an Alertmanager, alerts show on Prometheus's own page and reach nobody.
# alerting:
#   alertmanagers:
#     - static_configs: [{targets: ["127.0.0.1:9093"]}]

scrape_configs:
  # The rules and the dashboard find the daemons by this name.
  - job_name: exec-service
    static_configs:
      # From inside a cluster: exec-service.exec-system.svc:9020
      - targets: ["127.0.0.1:9020"]
    # With server.tls. The last two files are for server.tls.client_ca_file.
    # scheme: https
    # tls_config: {ca_file: ca.crt, cert_file: prometheus.crt, key_file: prometheus.key}
