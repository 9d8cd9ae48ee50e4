openapi: 3.1.0
info:
  title: Semel tasks
  version: "1"
  description: |
    The routes of `semel serve` and of the package `tasks/httptasks`. serve.md has the limits and the codes of the problems.
    Each GET also takes HEAD. Another method gets 405, and another path 404, each with a Problem.
    A body may be compressed with gzip, deflate, br or zstd.
servers:
  - url: http://127.0.0.1:8083
security:
  - token: []
paths:
  /submit/{subject}:
    post:
      operationId: submit
      summary: Store a task in its stream
      parameters:
        - {name: subject, in: path, required: true, schema: {type: string}, description: A NATS subject with no wildcard.}
        - {name: Idempotency-Key, in: header, required: true, schema: {type: string}, description: The task's key. Send the same one with every retry.}
        - {name: Prefer, in: header, schema: {type: string}, example: wait=10, description: How many seconds to wait for the result.}
        - {name: Semel-Expires, in: header, schema: {type: string, format: date-time}, description: A task that has not begun by then never runs.}
      requestBody:
        required: true
        content:
          application/json: {schema: {}}
          application/octet-stream: {}
      responses:
        "200":
          description: The task was done within the wait. The body is its result, or null if it has none.
          headers:
            Location: {$ref: "#/components/headers/Location"}
          content:
            application/json: {schema: {}}
            application/octet-stream: {}
        "202":
          description: The task is stored.
          headers:
            Location: {$ref: "#/components/headers/Location"}
          content:
            application/json: {schema: {$ref: "#/components/schemas/Accepted"}}
        "400": {$ref: "#/components/responses/Problem"}
        "401": {$ref: "#/components/responses/Problem"}
        "403": {$ref: "#/components/responses/Problem"}
        "404": {$ref: "#/components/responses/Problem", description: No stream takes the subject.}
        "410": {$ref: "#/components/responses/Problem", description: "The task was given up, or its result was erased."}
        "413": {$ref: "#/components/responses/Problem"}
        "422": {$ref: "#/components/responses/Problem", description: The key was first used for other content.}
        "500": {$ref: "#/components/responses/Problem", description: "The task is dead, or the server cannot use its database."}
        "502": {$ref: "#/components/responses/Problem", description: The task is held until a person decides.}
        "503": {$ref: "#/components/responses/Problem"}
  /tasks/{key}:
    get:
      operationId: state
      summary: Say how a task stands
      parameters:
        - $ref: "#/components/parameters/Key"
      responses:
        "200":
          description: The state, which is unknown until a worker has seen the task.
          content:
            application/json: {schema: {$ref: "#/components/schemas/State"}}
        "400": {$ref: "#/components/responses/Problem"}
        "401": {$ref: "#/components/responses/Problem"}
        "403": {$ref: "#/components/responses/Problem"}
        "500": {$ref: "#/components/responses/Problem"}
        "503": {$ref: "#/components/responses/Problem"}
  /tasks/{key}/events:
    get:
      operationId: events
      summary: Follow a task's states, progress and result
      parameters:
        - $ref: "#/components/parameters/Key"
        - {name: Last-Event-ID, in: header, schema: {type: string}, description: The id of the last event that the reader has applied.}
        - {name: last_event_id, in: query, schema: {type: string}, description: "The same, for a request with no such header."}
      responses:
        "200":
          description: Server-sent events. x-events gives the schema of each one's data.
          content:
            text/event-stream:
              schema: {type: string}
              x-events:
                state: {$ref: "#/components/schemas/State"}
                progress: {$ref: "#/components/schemas/Progress"}
                reset: {$ref: "#/components/schemas/Reset"}
                result: {$ref: "#/components/schemas/State"}
                problem: {$ref: "#/components/schemas/Problem"}
        "204": {description: The reader has had the result.}
        "400": {$ref: "#/components/responses/Problem"}
        "401": {$ref: "#/components/responses/Problem"}
        "403": {$ref: "#/components/responses/Problem"}
        "500": {$ref: "#/components/responses/Problem"}
        "503": {$ref: "#/components/responses/Problem"}
  /tasks/{key}/signals/{name}:
    post:
      operationId: signal
      summary: Give a task a signal
      parameters:
        - $ref: "#/components/parameters/Key"
        - $ref: "#/components/parameters/Name"
        - {name: Idempotency-Key, in: header, schema: {type: string}, description: "The signal's id, for a name that is asked for more than once under the key."}
      requestBody:
        required: true
        content:
          application/json: {schema: {}}
      responses:
        "200": {$ref: "#/components/responses/Receipt"}
        "400": {$ref: "#/components/responses/Problem"}
        "401": {$ref: "#/components/responses/Problem"}
        "403": {$ref: "#/components/responses/Problem"}
        "413": {$ref: "#/components/responses/Problem"}
        "500": {$ref: "#/components/responses/Problem"}
        "503": {$ref: "#/components/responses/Problem"}
  /tasks/{key}/messages/{name}:
    post:
      operationId: send
      summary: Add a message to one of a task's mailboxes
      parameters:
        - $ref: "#/components/parameters/Key"
        - $ref: "#/components/parameters/Name"
        - {name: Idempotency-Key, in: header, required: true, schema: {type: string}, description: "The message's id, which tells a retry from a new message."}
      requestBody:
        required: true
        content:
          application/json: {schema: {}}
      responses:
        "200": {$ref: "#/components/responses/Receipt"}
        "400": {$ref: "#/components/responses/Problem"}
        "401": {$ref: "#/components/responses/Problem"}
        "403": {$ref: "#/components/responses/Problem"}
        "413": {$ref: "#/components/responses/Problem"}
        "429": {$ref: "#/components/responses/Problem", description: The mailbox is full.}
        "500": {$ref: "#/components/responses/Problem"}
        "503": {$ref: "#/components/responses/Problem"}
  /tasks/{key}/cancel:
    post:
      operationId: cancel
      summary: Cancel a task and its children
      parameters:
        - $ref: "#/components/parameters/Key"
      requestBody:
        content:
          application/json:
            schema: {type: object, properties: {reason: {type: string}}}
      responses:
        "200": {$ref: "#/components/responses/Receipt"}
        "400": {$ref: "#/components/responses/Problem"}
        "401": {$ref: "#/components/responses/Problem"}
        "403": {$ref: "#/components/responses/Problem"}
        "413": {$ref: "#/components/responses/Problem"}
        "500": {$ref: "#/components/responses/Problem"}
        "503": {$ref: "#/components/responses/Problem"}
components:
  securitySchemes:
    token: {type: http, scheme: bearer, description: "$SEMEL_TOKEN of `semel serve`. A handler that you mount has your own authentication, and never answers 401."}
  parameters:
    Key: {name: key, in: path, required: true, schema: {type: string}, description: "Percent-encoded, slashes too."}
    Name: {name: name, in: path, required: true, schema: {type: string}, description: "Percent-encoded, slashes too."}
  headers:
    Location: {schema: {type: string}, description: "The task's state, as a relative reference."}
  responses:
    Receipt:
      description: What became of it.
      content:
        application/json: {schema: {$ref: "#/components/schemas/Receipt"}}
    Problem:
      description: A refusal or a failure. With Retry-After, send the same request again.
      content:
        application/problem+json: {schema: {$ref: "#/components/schemas/Problem"}}
  schemas:
    Accepted:
      type: object
      required: [key]
      properties:
        key: {type: string}
    State:
      type: object
      required: [key, state, unfinished]
      properties:
        key: {type: string}
        state: {type: string, enum: [unknown, queued, running, waiting, retrying, held, dead, done, given_up]}
        reason: {type: string, description: "Why it is parked, or how it was given up."}
        error: {type: string, description: "Only from `semel serve`, or with Config.ShowErrors."}
        until: {type: string, format: date-time, description: "Its next retry, or the earliest deadline of its waits."}
        waits: {type: array, items: {$ref: "#/components/schemas/Wait"}}
        paused: {type: boolean}
        unread: {type: array, items: {$ref: "#/components/schemas/Unread"}}
        result: {description: The result of a task that is done.}
        result_base64: {type: string, contentEncoding: base64, description: A result that is not JSON.}
        erased: {type: boolean, description: An operator has erased the result.}
        cancelled: {type: string, description: The reason of a cancel.}
        unfinished: {type: boolean, description: "The task, or work that descends from it, has yet to end."}
    Wait:
      type: object
      required: [name, kind]
      properties:
        name: {type: string}
        kind: {type: string, enum: [sleep, signal, next, first, children]}
        signals: {type: array, items: {type: string}}
        children: {type: array, items: {type: string}}
        mailbox: {type: string}
        until: {type: string, format: date-time}
    Unread:
      type: object
      required: [mailbox, id, payload]
      properties:
        mailbox: {type: string}
        id: {type: string}
        payload: {}
    Progress:
      type: object
      description: Append the value to the stream's list.
      required: [stream, index, value]
      properties:
        stream: {type: string}
        index: {type: integer, minimum: 0}
        value: {}
    Reset:
      type: object
      description: Cut the stream's list to `index` values. If `stream` is empty, empty every list.
      required: [stream, index]
      properties:
        stream: {type: string}
        index: {type: integer, minimum: 0}
    Receipt:
      type: object
      required: [receipt]
      properties:
        receipt: {type: string, enum: [stored, delivered, duplicate, conflict, late]}
        handed_on: {type: boolean, description: A cancel has found the key between two hops.}
        committed: {type: boolean, description: "A cancel was too late for one consumer, and in time for another."}
        wait_open: {type: boolean, description: A wait is open that takes only a signal with a new id.}
    Problem:
      type: object
      required: [type, title, status, code, detail]
      properties:
        type: {type: string}
        title: {type: string}
        status: {type: integer}
        code: {type: string, description: What a client matches on.}
        detail: {type: string}
