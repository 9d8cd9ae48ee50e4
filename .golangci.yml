version: "2"

run:
  build-tags: [docker, deployment, torture]
  relative-path-mode: cfg

linters:
  default: standard
  enable:
    - bodyclose
    - depguard
    - errorlint
    - misspell
    - nolintlint
    - revive
    - unconvert
  settings:
    errcheck:
      exclude-functions:
        # Deferred, where it does nothing after a commit.
        - (github.com/jackc/pgx/v5.Tx).Rollback
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      rules:
        - name: exported
          arguments: [disable-stuttering-check]
        - name: package-comments
    depguard:
      rules:
        # A program that imports the library must not compile in what only the
        # tools and tests need.
        library-stays-light:
          files:
            - "${base-path}/**.go"
            - "!${base-path}/{cmd,semeltest,examples,bench,internal/dev,internal/testing}/**"
            - "!$test"
          deny:
            - {pkg: github.com/nats-io/nats-server, desc: only internal/dev/devservers embeds the server}
            - {pkg: github.com/testcontainers, desc: only internal/dev/devservers starts containers}
            - {pkg: github.com/fergusstrange/embedded-postgres, desc: only internal/dev/devservers downloads Postgres}
            - {pkg: github.com/spf13/cobra, desc: cobra belongs in cmd}
            - {pkg: go.opentelemetry.io/otel/sdk, desc: the library uses the OpenTelemetry API only}
            - {pkg: github.com/semel/semel/internal/dev, desc: the developer tools use the library and it never uses them}
            - {pkg: github.com/semel/semel/internal/testing, desc: test scaffolding uses the library and it never uses that}
            - {pkg: github.com/semel/semel/semeltest, desc: it brings in the servers}
        grpc-stays-in-grpckey:
          files:
            - "${base-path}/**.go"
            - "!${base-path}/{dedupe/grpckey,examples,bench}/**"
            - "!$test"
          deny:
            - {pkg: google.golang.org/grpc, desc: gRPC belongs in dedupe/grpckey}
            - {pkg: github.com/semel/semel/dedupe/grpckey, desc: it brings in gRPC}
        # The demo is part of the CLI.
        mcp-stays-in-its-packages:
          files:
            - "${base-path}/**.go"
            - "!${base-path}/{mcp,internal/mcp}*/**"
            - "!${base-path}/{cmd,internal/dev/demo,internal/testing,examples,bench}/**"
            - "!$test"
          deny:
            - {pkg: github.com/modelcontextprotocol, desc: only the MCP packages and the CLI compile in the SDK}
            - {pkg: github.com/semel/semel/mcp, desc: it brings in the MCP SDK}
            - {pkg: github.com/semel/semel/internal/mcp, desc: it brings in the MCP SDK}
        model-sdks-stay-in-examples:
          files: ["${base-path}/**.go", "!${base-path}/examples/**"]
          deny:
            - {pkg: github.com/openai, desc: it belongs in the module examples/sdks}
            - {pkg: github.com/anthropics, desc: it belongs in the module examples/sdks}

        # Imports point one way:
        # root <- store <- ledger <- engine <- dedupe, outbox, effect <- consumer <- cmd.
        root-and-stack-stand-alone:
          files: ["${base-path}/*.go", "${base-path}/internal/dev/devservers/*.go", "!$test"]
          list-mode: lax
          allow: [github.com/semel/semel/internal/digest]
          deny:
            - {pkg: github.com/semel/semel/, desc: this package imports no other of the module}
            - {pkg: testing$, desc: it is linked into programs}
        below-engine:
          files: ["${base-path}/internal/{store,ledger,console}/*.go", "${base-path}/admin/*.go", "!$test"]
          deny:
            - {pkg: github.com/semel/semel/internal/engine, desc: this package lies below the engine}
        below-features:
          files: ["${base-path}/internal/{store,ledger,engine,console}/*.go", "${base-path}/admin/*.go", "!$test"]
          deny:
            - {pkg: github.com/semel/semel/dedupe, desc: imports point towards the root}
            - {pkg: github.com/semel/semel/outbox, desc: imports point towards the root}
            - {pkg: github.com/semel/semel/effect, desc: imports point towards the root}
        below-consumer:
          files:
            - "${base-path}/{dedupe,outbox,effect,migrations,admin}/**.go"
            - "${base-path}/internal/{store,ledger,engine,broker,relay,retention,message,pace,console}/*.go"
            - "!$test"
          deny:
            - {pkg: github.com/semel/semel/consumer, desc: imports point towards the root}
        engine-knows-no-broker:
          files: ["${base-path}/internal/{engine,ledger}/*.go", "!$test"]
          deny:
            - {pkg: github.com/nats-io, desc: the engine and the ledger know no NATS}
        examples-use-the-public-api:
          files: ["${base-path}/examples/**.go", "!$test"]
          deny:
            - {pkg: github.com/semel/semel/internal, desc: users copy the examples into their own modules}
  exclusions:
    presets: [std-error-handling]

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/semel/semel]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
