# A server, workers that train, Prometheus and Grafana. docs/deployment.md lists the settings.
name: gradwire

x-build: &build
  context: .
  dockerfile: deploy/Dockerfile
  args:
    BASE_IMAGE: ${GRADWIRE_BASE_IMAGE:-debian:12.11-slim}

# Workers have no rank of their own; the server gives each a free one.
x-worker: &worker
  # The service "worker" builds it for all.
  image: gradwire-worker:0.1.0
  pull_policy: never
  platform: &platform ${GRADWIRE_PLATFORM:-linux}
  depends_on:
    server: { condition: service_healthy }
  restart: on-failure:5
  deploy:
    replicas: ${GRADWIRE_WORKERS:-4}
  environment:
    GRADWIRE_SERVER: server:7070
    WORLD_SIZE: ${GRADWIRE_WORLD_SIZE:-${GRADWIRE_WORKERS:-4}}

services:
  server:
    image: gradwire-server:0.1.0
    pull_policy: build
    platform: *platform
    build: { <<: *build, target: server }
    # Only this file's network and the host's loopback reach it. See docker-compose.tls.yml.
    command: [--insecure]
    restart: unless-stopped
    ports:
      - 127.0.0.1:${GRADWIRE_PORT:-7070}:7070
      - 127.0.0.1:${GRADWIRE_HTTP_PORT:-9470}:9470
    volumes:
      - state:/state

  # A job keeps its settings, so its name includes them: other settings start another job.
  worker:
    <<: *worker
    pull_policy: build
    build: { <<: *build, target: worker }
    command:
      - train
      - --job=${GRADWIRE_JOB:-${GRADWIRE_MODEL:-mlp}-${GRADWIRE_COMPRESSOR:-stc}-${GRADWIRE_DENSITY:-0.0025}-x${GRADWIRE_WORLD_SIZE:-${GRADWIRE_WORKERS:-4}}}
      - --model=${GRADWIRE_MODEL:-mlp}
      - --compressor=${GRADWIRE_COMPRESSOR:-stc}
      - --density=${GRADWIRE_DENSITY:-0.0025}
      - --rounds=${GRADWIRE_ROUNDS:-30000}
      - --timeout=600

  rlhf:
    <<: *worker
    profiles: [replay]
    command:
      - rlhf
      - --job=rlhf-x${GRADWIRE_WORLD_SIZE:-${GRADWIRE_WORKERS:-4}}
      - --rounds=${GRADWIRE_ROUNDS:-10000}

  experts:
    <<: *worker
    profiles: [routing]
    command:
      - experts
      - --job=experts-x${GRADWIRE_WORLD_SIZE:-${GRADWIRE_WORKERS:-4}}
      - --rounds=${GRADWIRE_ROUNDS:-10000}

  denoise:
    <<: *worker
    profiles: [routing]
    command:
      - denoise
      - --job=denoise-x${GRADWIRE_WORLD_SIZE:-${GRADWIRE_WORKERS:-4}}
      - --rounds=${GRADWIRE_ROUNDS:-10000}

  gossip:
    <<: *worker
    profiles: [decentralised, decentralized]
    command:
      - gossip
      - --job=gossip-x${GRADWIRE_WORLD_SIZE:-${GRADWIRE_WORKERS:-4}}
      - --rounds=${GRADWIRE_ROUNDS:-10000}

  prometheus:
    image: gradwire-prometheus:0.1.0
    pull_policy: build
    build:
      context: deploy/prometheus
      args:
        BASE_IMAGE: ${GRADWIRE_PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    restart: unless-stopped
    ports:
      - 127.0.0.1:${GRADWIRE_PROMETHEUS_PORT:-9090}:9090
    volumes:
      - prometheus:/prometheus

  grafana:
    image: gradwire-grafana:0.1.0
    pull_policy: build
    build:
      context: deploy/grafana
      args:
        BASE_IMAGE: ${GRADWIRE_GRAFANA_IMAGE:-grafana/grafana:12.1.1}
    depends_on: [prometheus]
    restart: unless-stopped
    ports:
      - 127.0.0.1:${GRADWIRE_GRAFANA_PORT:-3000}:3000
    environment:
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/gradwire.json
      # Everyone may look, and there is no account to log in to.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      # It makes no call to the internet.
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PLUGIN_ADMIN_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"

volumes:
  state:
  prometheus:
