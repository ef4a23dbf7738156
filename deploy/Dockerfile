# The images of gradwire-server (--target server) and gradwire-worker (--target worker). Build from
# the repository's root. The base must be Debian 12 or later, or a derivative that has its packages.
ARG BASE_IMAGE=debian:12.11-slim

FROM ${BASE_IMAGE} AS toolchain
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates curl dataset-fashion-mnist \
 && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY run environment.yml ./
COPY scripts/toolchain.sh scripts/
RUN ./run toolchain

FROM toolchain AS build
COPY . .
RUN ./run image-files /out

FROM ${BASE_IMAGE} AS runtime
RUN useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin gradwire \
 && install --directory --owner gradwire --mode 700 /state
ENV PATH=/opt/gradwire/bin:$PATH

FROM runtime AS server
COPY --from=build /out/server /opt/gradwire
USER 10001
VOLUME /state
EXPOSE 7070 9470
# The HTTP port opens once the state has been recovered.
HEALTHCHECK --interval=5s --timeout=3s --start-period=5m CMD ["bash", "-c", \
  "exec 3<>/dev/tcp/127.0.0.1/9470 && printf 'GET /healthz HTTP/1.0\\r\\n\\r\\n' >&3 && grep -qx ok <&3"]
# The server refuses this address until it is also given TLS and a token, or --insecure.
ENTRYPOINT ["gradwire-server", "--listen=0.0.0.0:7070", "--http=0.0.0.0:9470", "--state-dir=/state"]

FROM runtime AS worker
COPY --from=toolchain /usr/share/datasets/fashion-mnist /usr/share/datasets/fashion-mnist
COPY --from=toolchain /usr/share/doc/dataset-fashion-mnist /usr/share/doc/dataset-fashion-mnist
COPY --from=toolchain /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/worker /opt/gradwire
ENV GRADWIRE_ALIVE_FILE=/tmp/alive \
    GRPC_DEFAULT_SSL_ROOTS_FILE_PATH=/etc/ssl/certs/ca-certificates.crt
USER 10001
# The worker rewrites the file in every step, and while it waits.
HEALTHCHECK --interval=10s --timeout=3s --start-period=2m CMD ["bash", "-c", \
  "find \"$GRADWIRE_ALIVE_FILE\" -mmin -2 | grep -q ."]
ENTRYPOINT ["gradwire-worker"]
CMD ["--help"]
