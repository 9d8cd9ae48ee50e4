# Postgres and NATS for development, on the same ports as `semel dev`. Neither starts without a secret:
#
#   export SEMEL_COMPOSE_SECRET=$(openssl rand -hex 16)
#   docker compose up -d
#
# Keep it, since Postgres stores it with the data. docs/servers.md has the URLs.
# The data outlives `docker compose down`; add --volumes to remove it.

services:
  postgres:
    image: ${SEMEL_POSTGRES_IMAGE:-postgres:17-alpine}
    command: ["postgres", "-c", "max_connections=300"]
    environment:
      POSTGRES_USER: app
      POSTGRES_PASSWORD: ${SEMEL_COMPOSE_SECRET:-}
      POSTGRES_DB: semel
      # Stated, because the image's default differs between major versions.
      PGDATA: /var/lib/postgresql/data
    ports:
      - "127.0.0.1:${SEMEL_POSTGRES_PORT:-54329}:5432"
    volumes:
      - postgres:/var/lib/postgresql/data
    shm_size: 256m
    healthcheck:
      # Over TCP, since the socket already answers while the image initialises.
      test: ["CMD", "pg_isready", "-h", "127.0.0.1", "-U", "app", "-d", "semel"]
      interval: 2s
      timeout: 5s
      retries: 30

  nats:
    # The alpine variant has a shell, and the wget that the health check needs.
    image: ${SEMEL_NATS_IMAGE:-nats:2.15-alpine}
    environment:
      SEMEL_COMPOSE_SECRET: ${SEMEL_COMPOSE_SECRET:-}
    # The token goes through a file, since every account on the machine can read a process's arguments.
    entrypoint:
      - /bin/sh
      - -ec
      - |
        echo "authorization { token: '$${SEMEL_COMPOSE_SECRET:?must be set}' }" >/data/token.conf
        exec nats-server --config /data/token.conf --jetstream --store_dir /data --http_port 8222
    ports:
      - "127.0.0.1:${SEMEL_NATS_PORT:-42229}:4222"
    volumes:
      - nats:/data
    healthcheck:
      test: ["CMD", "wget", "-q", "-O", "/dev/null", "http://127.0.0.1:8222/healthz"]
      interval: 2s
      timeout: 5s
      retries: 30

volumes:
  postgres:
  nats:
