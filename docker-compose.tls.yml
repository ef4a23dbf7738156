# Turns on TLS and the token:
#
#   deploy/make-secrets.sh
#   docker compose -f docker-compose.yml -f docker-compose.tls.yml up

x-worker: &worker
  entrypoint: [sh, -c, 'exec gradwire-worker "$$@" --token-file=/run/secrets/token', worker]
  environment:
    GRADWIRE_TLS_CA: /run/secrets/ca.pem
  secrets: [ca.pem, token]

services:
  server:
    command:
      - --tls-cert=/run/secrets/server.pem
      - --tls-key=/run/secrets/server.key
      - --token-file=/run/secrets/token
    secrets: [server.pem, server.key, token]
  worker: *worker
  rlhf: *worker
  experts: *worker
  denoise: *worker
  gossip: *worker

secrets:
  ca.pem: { file: "${GRADWIRE_SECRETS:-./deploy/secrets}/ca.pem" }
  server.pem: { file: "${GRADWIRE_SECRETS:-./deploy/secrets}/server.pem" }
  server.key: { file: "${GRADWIRE_SECRETS:-./deploy/secrets}/server.key" }
  token: { file: "${GRADWIRE_SECRETS:-./deploy/secrets}/token" }
