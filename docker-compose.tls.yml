# Turns on TLS and the token:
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
  - &token
    <<: *ca
    source: ${GRADWIRE_SECRETS:-./deploy/secrets}/token
    target: /run/secrets/token
  - &certificate
    <<: *ca
    source: ${GRADWIRE_SECRETS:-./deploy/secrets}/server.pem
    target: /run/secrets/server.pem
  - &key
    <<: *ca
    source: ${GRADWIRE_SECRETS:-./deploy/secrets}/server.key
    target: /run/secrets/server.key

x-worker: &worker
  entrypoint: [sh, -c, 'exec gradwire-worker "$$@" --token-file=/run/secrets/token', worker]
  environment:
    GRADWIRE_TLS_CA: /run/secrets/ca.pem
  volumes: [*ca, *token]

services:
  server:
    command:
      - --tls-cert=/run/secrets/server.pem
      - --tls-key=/run/secrets/server.key
      - --token-file=/run/secrets/token
    volumes: [*certificate, *key, *token]
  worker: *worker
  rlhf: *worker
  experts: *worker
  denoise: *worker
  gossip: *worker
