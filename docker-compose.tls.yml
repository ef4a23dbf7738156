# Turns on TLS and tokens:
#
#   deploy/make-secrets.sh
#   docker compose -f docker-compose.yml -f docker-compose.tls.yml up

# Compose's own secrets cannot be given a label for SELinux.
x-secrets:
  - &ca
    source: ${GRADWIRE_SECRETS:-./deploy/secrets}/ca.pem
    target: /run/secrets/ca.pem
    type: bind
    read_only: true
    bind: { selinux: z, create_host_path: false }
  - &operator-token
    <<: *ca
    source: ${GRADWIRE_SECRETS:-./deploy/secrets}/token
    target: /run/secrets/token
  - &worker-token
    <<: *ca
    source: ${GRADWIRE_SECRETS:-./deploy/secrets}/worker.token
    target: /run/secrets/worker.token
  - &http-token
    <<: *ca
    source: ${GRADWIRE_SECRETS:-./deploy/secrets}/http.token
    target: /run/secrets/http.token
  - &certificate
    <<: *ca
    source: ${GRADWIRE_SECRETS:-./deploy/secrets}/server.pem
    target: /run/secrets/server.pem
  - &key
    <<: *ca
    source: ${GRADWIRE_SECRETS:-./deploy/secrets}/server.key
    target: /run/secrets/server.key

x-worker: &worker
  entrypoint: [sh, -c, 'exec gradwire-worker "$$@" --token-file=/run/secrets/worker.token', worker]
  environment:
    GRADWIRE_TLS_CA: /run/secrets/ca.pem
  volumes: [*ca, *worker-token]

services:
  server:
    command:
      - --tls-cert=/run/secrets/server.pem
      - --tls-key=/run/secrets/server.key
      - --token-file=/run/secrets/token
      - --worker-token-file=/run/secrets/worker.token
      - --http-token-file=/run/secrets/http.token
    volumes: [*certificate, *key, *operator-token, *worker-token, *http-token]
  prometheus:
    command: [--config.file=/etc/prometheus/prometheus.token.yml, --storage.tsdb.path=/prometheus]
    volumes: [*http-token]
  worker: *worker
  rlhf: *worker
  experts: *worker
  denoise: *worker
  gossip: *worker
