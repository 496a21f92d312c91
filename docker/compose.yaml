# PostgreSQL, any number of replicas, and HAProxy in front:
#   docker/make-secrets.sh
#   docker compose -f docker/compose.yaml up --scale quantd=4
services:
  proxy:
    image: haproxy:2.6
    ports:
      - "${PUBLISH:-127.0.0.1:8080}:8080"
    environment:
      PROXY_LISTEN: ":8080"
      REPLICAS: quantd:8080
      # Docker's own resolver, which answers a service's name with the address of each replica.
      RESOLVER: 127.0.0.11:53
    volumes:
      - ./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    depends_on:
      - quantd
    stop_grace_period: 30s
    restart: unless-stopped

  quantd:
    build: ..
    deploy:
      replicas: 2
      resources:
        limits:
          # A replica sizes its budgets from this. With no limit, each would count on the whole machine.
          memory: ${REPLICA_MEMORY:-4G}
    environment:
      QUANTD_STORE: postgresql://quantd@database/quantd
      QUANTD_STORE_PASSWORD_FILE: /run/secrets/database_password
      QUANTD_STORE_CONNECTIONS: "8"
      QUANTD_TOKEN_FILE: /run/secrets/tokens
      QUANTD_LOG_FORMAT: json
    secrets:
      - database_password
      - tokens
    depends_on:
      database:
        condition: service_healthy
    read_only: true
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    # Longer than --drain-timeout.
    stop_grace_period: 30s
    restart: unless-stopped

  database:
    image: postgres:15
    # Room for the connections of as many replicas as the proxy takes.
    command: ["postgres", "-c", "max_connections=400"]
    environment:
      POSTGRES_USER: quantd
      POSTGRES_DB: quantd
      POSTGRES_PASSWORD_FILE: /run/secrets/database_password
    secrets:
      - database_password
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, because the server that sets up a new database listens on its Unix socket alone.
      test: ["CMD", "pg_isready", "-h", "127.0.0.1", "-U", "quantd"]
      interval: 2s
      retries: 60
    restart: unless-stopped

secrets:
  database_password:
    file: ./secrets/database_password
  tokens:
    file: ./secrets/tokens

volumes:
  database:
