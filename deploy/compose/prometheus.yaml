global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yaml]

scrape_configs:
  # The alert rules know the service by this name.
  - job_name: meshwright
    scheme: https
    static_configs:
      - targets: ["service:7451"]
    authorization: {credentials_file: /run/secrets/view-token}
    tls_config: {ca_file: /run/secrets/service.pem, server_name: localhost}
