# prometheus.yml for a server with tokens, as docker-compose.tls.yml starts it.
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - rules.yml

scrape_configs:
  - job_name: gradwire
    authorization:
      credentials_file: /run/secrets/http.token
    static_configs:
      - targets: ["server:9470"]
