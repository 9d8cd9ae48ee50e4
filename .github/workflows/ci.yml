name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The release is built from history.
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
          cache-dependency-path: "**/go.sum"
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      - run: bash .ci/run
        env:
          # This runner can pull images, so the Docker tests get the real ones.
          SEMEL_CI_IMAGES: official

  versions:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - {postgres: 13, suite: all}
          - {postgres: 14, suite: exercise}
          - {postgres: 15, suite: exercise}
          - {postgres: 16, suite: exercise}
          - {postgres: 17, suite: exercise}
          - {postgres: 18, suite: all}
    env:
      SEMEL_CI_POSTGRES: /usr/lib/postgresql/${{ matrix.postgres }}/bin
      SEMEL_CI_PGBOUNCER: /usr/sbin
      SEMEL_CI_SUITE: ${{ matrix.suite }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
          cache-dependency-path: "**/go.sum"
      - name: Install Postgres and PgBouncer from the PostgreSQL project's repository
        run: |
          sudo apt-get update
          sudo apt-get install --yes postgresql-common
          sudo /usr/share/postgresql-common/pgdg/apt.postgresql.org.sh -y
          sudo apt-get install --yes "postgresql-${{ matrix.postgres }}" pgbouncer
      - run: bash .ci/run versions
