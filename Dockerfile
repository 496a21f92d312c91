FROM debian:bookworm-slim AS build
WORKDIR /src
COPY scripts/packages scripts/packages
RUN scripts/packages --install build && rm -rf /var/lib/apt/lists/*
COPY CMakeLists.txt ./
COPY cmake cmake
COPY core core
COPY api api
COPY server server
RUN cmake -S . -B build && cmake --build build --target quantd -j "$(nproc)" && strip build/quantd

FROM debian:bookworm-slim
# Debian drops a version when it ships a security fix, so a pinned one would soon fail to install.
# OpenBLAS must be the pthread build: the serial one is not safe to call from several threads.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends libmicrohttpd12 libgnutls30 libjansson4 libsqlite3-0 libpq5 \
        libopenblas0-pthread zlib1g libzip4 libxxhash0 libunistring2 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --no-log-init --uid 10001 --user-group --home-dir /data --shell /usr/sbin/nologin quantd \
    && install -d -o quantd -g quantd /data
COPY --from=build /src/build/quantd /usr/local/bin/quantd
COPY LICENSE /usr/share/doc/quantd/LICENSE

# quantd splits work over its own threads, so OpenBLAS need start none.
ENV QUANTD_LISTEN=0.0.0.0:8080 QUANTD_STORE=/data/quantd.db OPENBLAS_NUM_THREADS=1
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8080
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["quantd", "--health-check"]
STOPSIGNAL SIGTERM
ENTRYPOINT ["quantd"]
