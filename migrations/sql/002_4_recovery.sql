-- A number that a consumer's workers raise while they work, and then copy to NATS.
-- If the copy is ever ahead, Postgres has lost commits.
CREATE TABLE {schema}.beats (
    consumer       text PRIMARY KEY,
    beat           bigint NOT NULL,
    at             timestamptz NOT NULL,
    acked_through  bigint NOT NULL, -- every message up to this sequence had committed before the beat did
    stream_created bigint NOT NULL, -- nanoseconds since 1970
    mirrored       boolean NOT NULL -- NATS had a copy of an earlier beat
);

-- Each time that Postgres was found to have lost commits. Never purged: a task that
-- is older than a loss may still be waiting.
CREATE TABLE {schema}.losses (
    seq           bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    consumer      text NOT NULL,
    noticed_at    timestamptz NOT NULL DEFAULT clock_timestamp(),
    broker_time   timestamptz NOT NULL, -- the same moment, by the clock that stamps messages
    survived_at   timestamptz, -- the last beat that Postgres still has, if any
    acked_through bigint NOT NULL, -- that beat's, or 0
    recovered_at  timestamptz -- NULL while the alarm is on
);

-- The roots of tasks that were stored before a loss and ran after it, and of the messages
-- that were unsent then. What they send is new to the broker, and may have run before all the same.
-- The rows stay, as those of losses do, since nothing tells when a root's last descendant has ended.
CREATE TABLE {schema}.old_roots (
    scope     text NOT NULL,
    key       text NOT NULL,
    stored_at timestamptz NOT NULL,
    PRIMARY KEY (scope, key)
);
