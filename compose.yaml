# One daemon on SQLite, reachable from this machine alone: docker compose up
# For PostgreSQL and replicas, see docker/compose.yaml.
services:
  quantd:
    build: .
    ports:
      - "127.0.0.1:8080:8080"
    environment:
      # Safe only while the port is published on loopback. Before you widen it, set QUANTD_TOKEN_FILE in its place.
      QUANTD_ALLOW_NO_TOKEN: "true"
      # The name by which other services of this file call it.
      QUANTD_ALLOW_HOSTS: quantd
    volumes:
      - data:/data
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    # Longer than --drain-timeout.
    stop_grace_period: 30s
    restart: unless-stopped

volumes:
  data:
