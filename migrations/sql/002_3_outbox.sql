-- A table with no key cannot be deleted from while a publication includes it, and
-- this one may be too large to index now. Whole rows are logged only when
-- wal_level is logical.
ALTER TABLE {schema}.outbox_sent REPLICA IDENTITY FULL;

ALTER TABLE {schema}.outbox
    ADD COLUMN needs_listener boolean NOT NULL DEFAULT false, -- it is not sent to a stream that would drop it unread
    ADD COLUMN blocks_subject boolean NOT NULL DEFAULT false, -- what it is stuck on would stop any message on its subject
    ADD COLUMN unanswered boolean NOT NULL DEFAULT false, -- a copy left with no fence and got no answer, so it may yet arrive
    ADD COLUMN fenced_until timestamptz; -- from then on, the stream refuses what earlier relays have staged

-- Purging and a key's state ask whether it has an unsent message.
CREATE INDEX outbox_by_key ON {schema}.outbox (key);
CREATE INDEX outbox_by_parent ON {schema}.outbox (parent);
CREATE INDEX outbox_blocking ON {schema}.outbox (subject) WHERE blocks_subject;

-- Purges whose last round failed. A round that succeeds deletes its row.
CREATE TABLE {schema}.purge_failures (
    name     text PRIMARY KEY,
    since    timestamptz NOT NULL DEFAULT now(),
    last_at  timestamptz NOT NULL DEFAULT now(),
    failures integer NOT NULL DEFAULT 1,
    error    text NOT NULL
);
