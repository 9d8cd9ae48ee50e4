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
            - "!${base-path}/{mcptool,internal/request/gateway,internal/request/mcpmeta}/**"
            - "!${base-path}/{cmd,internal/dev/demo,internal/testing,examples,bench}/**"
            - "!$test"
          deny:
            - {pkg: github.com/modelcontextprotocol, desc: only the MCP packages and the CLI compile in the SDK}
            - {pkg: github.com/semel/semel/mcp, desc: it brings in the MCP SDK}
            - {pkg: github.com/semel/semel/internal/request/gateway, desc: it brings in the MCP SDK}
            - {pkg: github.com/semel/semel/internal/request/mcpmeta, desc: it brings in the MCP SDK}
        model-sdks-stay-in-examples:
          files: ["${base-path}/**.go", "!${base-path}/examples/**"]
          deny:
            - {pkg: github.com/openai, desc: it belongs in the module examples/sdks}
            - {pkg: github.com/anthropics, desc: it belongs in the module examples/sdks}

        # The layers, from the bottom up. Each may import only what it lists of this module.
        # docs/architecture.md draws them.
        root:
          files: ["${base-path}/*.go", "${base-path}/internal/dev/devservers/*.go", "!$test"]
          list-mode: lax
          allow: [github.com/semel/semel/internal/kit/digest, github.com/semel/semel/internal/kit/meant, github.com/semel/semel/internal/dev/process]
          deny:
            - {pkg: github.com/semel/semel/, desc: this package lies at the bottom}
            - {pkg: testing$, desc: it is linked into programs}
        kit:
          files: ["${base-path}/internal/{kit,canon,pg}/**.go", "!$test"]
          list-mode: lax
          allow: [github.com/semel/semel/internal/kit]
          deny: &upwards
            - {pkg: github.com/semel/semel/, desc: it lies in a layer above this package; see docs/architecture.md}
        schema:
          files: ["${base-path}/internal/{schema,telemetry}/**.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/semel/semel/internal/kit
            - github.com/semel/semel/internal/pg
            - github.com/semel/semel/internal/schema
          deny: *upwards
        shared:
          files: ["${base-path}/internal/{message,upkeep,broker}/**.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/semel/semel/internal/kit
            - github.com/semel/semel/internal/pg
            - github.com/semel/semel/internal/schema
            - github.com/semel/semel/internal/telemetry
            - github.com/semel/semel/internal/message
          deny: *upwards
        features:
          files: ["${base-path}/internal/{journal,progress,relay}/**.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/semel/semel/internal/kit
            - github.com/semel/semel/internal/canon
            - github.com/semel/semel/internal/pg
            - github.com/semel/semel/internal/schema
            - github.com/semel/semel/internal/telemetry
            - github.com/semel/semel/internal/message
            - github.com/semel/semel/internal/upkeep
            - github.com/semel/semel/internal/broker
            - github.com/semel/semel/internal/progress
          deny: *upwards
        task:
          files: ["${base-path}/internal/{task,recovery,history}/**.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/semel/semel/internal/kit
            - github.com/semel/semel/internal/canon
            - github.com/semel/semel/internal/pg
            - github.com/semel/semel/internal/schema
            - github.com/semel/semel/internal/telemetry
            - github.com/semel/semel/internal/message
            - github.com/semel/semel/internal/upkeep
            - github.com/semel/semel/internal/broker
            - github.com/semel/semel/internal/progress
            - github.com/semel/semel/internal/journal
          deny: *upwards
        queue:
          files: ["${base-path}/internal/queue/**.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/semel/semel/internal/kit
            - github.com/semel/semel/internal/canon
            - github.com/semel/semel/internal/pg
            - github.com/semel/semel/internal/schema
            - github.com/semel/semel/internal/telemetry
            - github.com/semel/semel/internal/message
            - github.com/semel/semel/internal/upkeep
            - github.com/semel/semel/internal/broker
            - github.com/semel/semel/internal/progress
            - github.com/semel/semel/internal/journal
            - github.com/semel/semel/internal/task
          deny: *upwards
        doors:
          files: ["${base-path}/{dedupe,outbox,effect,await,progress,tasks,sqltx,migrations,admin,internal/request,internal/console}/**.go", "!$test"]
          deny:
            - {pkg: github.com/semel/semel/consumer, desc: only a worker needs it; the other packages stand without}
        tasks-know-no-broker:
          files: ["${base-path}/internal/{pg,schema,message,journal,progress,task}/**.go", "!$test"]
          deny:
            - {pkg: github.com/nats-io, desc: a program with no broker uses this package}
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
