-- The inbox: one row for each (consumer, scope, key, hop). Its row lock is the
-- claim. The id starts with 5 bytes of the key's own hash, so the primary key
-- also finds a key across consumers. Writing a result changes no indexed
-- column, and the fill factor leaves room to do it within the page.
CREATE TABLE {schema}.keys (
    id          uuid PRIMARY KEY,
    last_seen   timestamptz NOT NULL,
    finished_at timestamptz,
    duplicates  integer NOT NULL DEFAULT 0,
    attempts    integer NOT NULL DEFAULT 0,
    consumer    text NOT NULL,
    scope       text NOT NULL,
    key         text NOT NULL,
    hop         text NOT NULL,
    root        text NOT NULL,
    parent      text NOT NULL,
    outcome     text, -- done, abandoned or discarded; NULL while in pending
    fingerprint bytea, -- a version byte, then the hash
    result      bytea
) WITH (fillfactor = 45, autovacuum_vacuum_scale_factor = 0.05);
CREATE INDEX keys_by_age ON {schema}.keys (consumer, last_seen);
CREATE INDEX keys_by_parent ON {schema}.keys (parent) WHERE parent <> '';

-- Tasks that are not finished. A row has its key's id, unless it is set aside:
-- then the message holds no key (it has none, conflicts, or has no handler
-- yet) and the id comes from its place in the stream.
CREATE TABLE {schema}.pending (
    id         uuid PRIMARY KEY,
    aside      boolean NOT NULL,
    consumer   text NOT NULL,
    scope      text NOT NULL,
    key        text NOT NULL,
    hop        text NOT NULL,
    state      text NOT NULL, -- running, retrying, held, dead or conflict
    reason     text NOT NULL,
    error      text NOT NULL,
    attempts   integer NOT NULL, -- attempts spent
    stalls     integer NOT NULL, -- runs in a row that failed through no fault of the task
    crashes    integer NOT NULL, -- runs in a row that began and never reported back
    abandoning boolean NOT NULL,
    token      uuid, -- the lease
    due_at     timestamptz, -- the next run, or the end of the lease; NULL waits for a person
    created_at timestamptz NOT NULL DEFAULT now(),
    updated_at timestamptz NOT NULL DEFAULT now(),
    subject    text NOT NULL, -- for matching and display; the envelope has the exact bytes
    envelope   bytea, -- subject and headers; NULL for a request, which only its caller can retry
    payload    bytea,
    stream     text NOT NULL,
    stream_seq bigint NOT NULL,
    stored_at  timestamptz
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);
CREATE INDEX pending_by_due ON {schema}.pending (consumer, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX pending_by_key ON {schema}.pending (key);

-- Why a task was parked, each time an attempt was spent or the reason changed.
CREATE TABLE {schema}.attempts (
    seq      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at       timestamptz NOT NULL DEFAULT now(),
    task     uuid NOT NULL,
    consumer text NOT NULL,
    scope    text NOT NULL,
    key      text NOT NULL,
    hop      text NOT NULL,
    attempt  integer NOT NULL,
    state    text NOT NULL,
    reason   text NOT NULL,
    error    text NOT NULL
);
CREATE INDEX attempts_by_key ON {schema}.attempts (key);
CREATE INDEX attempts_by_age ON {schema}.attempts (consumer, at);

-- Messages not yet known to be in their stream. A row with a floor may have
-- been published: if so, it lies above that floor.
CREATE TABLE {schema}.outbox (
    id            uuid PRIMARY KEY, -- sent as Nats-Msg-Id
    seq           bigint GENERATED ALWAYS AS IDENTITY,
    created_at    timestamptz NOT NULL DEFAULT now(),
    not_before    timestamptz NOT NULL,
    due_at        timestamptz NOT NULL, -- when a relay next looks, or its claim ends
    token         uuid, -- the relay's claim
    floor_created bigint, -- times are the broker's, in nanoseconds since 1970
    floor_seq     bigint,
    floor_time    bigint,
    failures      integer NOT NULL DEFAULT 0,
    floor_stream  text,
    consumer      text NOT NULL, -- the sender
    scope         text NOT NULL,
    key           text NOT NULL,
    hop           text NOT NULL,
    parent        text NOT NULL, -- the sender's key
    subject       text NOT NULL,
    ordering_key  text,
    reason        text, -- why it is stuck
    error         text,
    envelope      bytea NOT NULL,
    payload       bytea NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, vacuum_truncate = false);
CREATE INDEX outbox_by_due ON {schema}.outbox (due_at);
CREATE INDEX outbox_in_order ON {schema}.outbox (scope, ordering_key, seq) WHERE ordering_key IS NOT NULL;

-- Sent messages, kept because a broker's ack is not an fsync. created_at equals
-- the sender's keys.finished_at, which is how a task's messages are found.
CREATE TABLE {schema}.outbox_sent (
    id           uuid NOT NULL,
    seq          bigint NOT NULL,
    created_at   timestamptz NOT NULL,
    sent_at      timestamptz NOT NULL DEFAULT now(),
    stream_seq   bigint NOT NULL,
    unverified   boolean NOT NULL, -- published with no proof that no earlier copy was stored
    stream       text NOT NULL,
    consumer     text NOT NULL,
    scope        text NOT NULL,
    key          text NOT NULL,
    hop          text NOT NULL,
    parent       text NOT NULL,
    subject      text NOT NULL,
    ordering_key text,
    envelope     bytea NOT NULL,
    payload      bytea NOT NULL
);
CREATE INDEX outbox_sent_by_age ON {schema}.outbox_sent (created_at);
CREATE INDEX outbox_sent_unverified ON {schema}.outbox_sent (sent_at) WHERE unverified;

-- The ledger: one row for each (name, scope, key, label), and one more for its
-- undo. The id is the reference that the provider sees.
CREATE TABLE {schema}.effects (
    id            uuid PRIMARY KEY,
    name          text NOT NULL,
    scope         text NOT NULL,
    key           text NOT NULL,
    label         text NOT NULL,
    undoes        uuid, -- set on the record of an undo
    consumer      text NOT NULL, -- who called last
    hop           text NOT NULL,
    state         text NOT NULL, -- calling, unknown, done, failed, rejected, held, undoing or undone
    attempt       integer NOT NULL,
    token         uuid NOT NULL, -- new with every change
    undoable      boolean NOT NULL,
    fingerprint   bytea NOT NULL,
    input         bytea NOT NULL,
    output        bytea,
    error         text NOT NULL,
    created_at    timestamptz NOT NULL DEFAULT clock_timestamp(),
    updated_at    timestamptz NOT NULL DEFAULT clock_timestamp(),
    first_sent_at timestamptz,
    deadline      timestamptz, -- of the last call
    likeness      uuid, -- hash of what a look-alike must share
    guard_until   timestamptz,
    resembles     uuid,
    approved      boolean NOT NULL DEFAULT false
);
CREATE INDEX effects_by_key ON {schema}.effects (key);
CREATE INDEX effects_by_age ON {schema}.effects (consumer, created_at);
CREATE INDEX effects_by_likeness ON {schema}.effects (likeness, guard_until) WHERE likeness IS NOT NULL;
CREATE INDEX effects_open ON {schema}.effects (created_at) WHERE state IN ('calling', 'unknown', 'held');

-- Runs of unknown outcomes. An effect with no row here is healthy.
CREATE TABLE {schema}.pauses (
    name     text PRIMARY KEY,
    unknowns integer NOT NULL,
    length   interval NOT NULL,
    until    timestamptz -- NULL while the run is too short to pause
);

CREATE TABLE {schema}.memos (
    id         uuid PRIMARY KEY,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    consumer   text NOT NULL,
    scope      text NOT NULL,
    key        text NOT NULL,
    hop        text NOT NULL,
    name       text NOT NULL,
    value      bytea NOT NULL
);
CREATE INDEX memos_by_key ON {schema}.memos (key);
CREATE INDEX memos_by_age ON {schema}.memos (consumer, created_at);

-- What operators did. Never purged.
CREATE TABLE {schema}.audit (
    seq      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at       timestamptz NOT NULL DEFAULT now(),
    actor    text NOT NULL,
    action   text NOT NULL,
    target   uuid NOT NULL, -- a task, an effect or an outgoing message
    consumer text NOT NULL,
    scope    text NOT NULL,
    key      text NOT NULL,
    detail   text NOT NULL
);
CREATE INDEX audit_by_key ON {schema}.audit (key);

-- No key of a message stored after the watermark has been purged.
CREATE TABLE {schema}.consumers (
    name      text PRIMARY KEY,
    stream    text NOT NULL, -- empty for an inbox with no broker
    durable   text NOT NULL,
    retention interval NOT NULL,
    watermark timestamptz,
    seen_at   timestamptz NOT NULL DEFAULT now()
);

-- Counts for the console. They are added every few seconds, outside the tasks'
-- transactions, so a crash loses some.
CREATE TABLE {schema}.activity (
    consumer   text NOT NULL,
    minute     timestamptz NOT NULL,
    done       bigint NOT NULL,
    duplicates bigint NOT NULL,
    parked     bigint NOT NULL,
    PRIMARY KEY (consumer, minute)
);

-- Lets a guard stop a COMMIT that was sent in the same round trip.
CREATE FUNCTION {schema}.fail(code text) RETURNS boolean LANGUAGE plpgsql
AS 'BEGIN RAISE EXCEPTION USING ERRCODE = code, MESSAGE = ''a Semel guard stopped the transaction''; END';
