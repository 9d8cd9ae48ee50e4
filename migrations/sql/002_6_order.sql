-- The queue, for consumers with ordering keys, fair turns or a cap for each scope.
-- A message is copied to queue_intake and acked. Once every earlier message is
-- known to be in Postgres, it is placed: moved to queue_entries, at the end of its
-- track. A track's entries run in order.

-- One row for each consumer that has ever had a queue.
CREATE TABLE {schema}.queues (
    consumer text PRIMARY KEY,
    placed   bigint NOT NULL DEFAULT 0, -- how many entries have been given a position
    adopted  boolean NOT NULL DEFAULT false -- tasks that were parked without order have their places
);

CREATE TABLE {schema}.queue_intake (
    consumer     text NOT NULL,
    stream_seq   bigint NOT NULL,
    stored_at    timestamptz NOT NULL,
    arrival      bigint GENERATED ALWAYS AS IDENTITY,
    task         uuid NOT NULL, -- its id in keys
    track        uuid NOT NULL,
    parked       uuid, -- this column and the next two are as in queue_entries
    due          boolean NOT NULL,
    unrun_at     timestamptz NOT NULL,
    scope        text NOT NULL,
    key          text NOT NULL,
    ordering_key text NOT NULL,
    route        text NOT NULL,
    stream       text NOT NULL,
    envelope     bytea NOT NULL,
    payload      bytea NOT NULL,
    ancestors    uuid[], -- the tasks that await it, directly or not
    PRIMARY KEY (consumer, stream_seq, stored_at)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, vacuum_truncate = false);

-- An entry stays until its task has ended, also while that is parked in pending.
CREATE TABLE {schema}.queue_entries (
    track      uuid NOT NULL,
    position   bigint NOT NULL, -- shared with the task's copies, and with the descendants that it awaits
    rank       integer NOT NULL, -- below its ancestor's for a descendant, and otherwise 0
    serial     bigint NOT NULL,
    task       uuid NOT NULL,
    parked     uuid, -- the row in pending that it was last known to have
    due        boolean NOT NULL, -- that row waits only for its turn
    -- If a key that was seen at this time may have been purged, so may this task's.
    -- NULL: the task has not run, however long ago its message was stored.
    unrun_at   timestamptz,
    stream_seq bigint NOT NULL,
    stored_at  timestamptz NOT NULL,
    key        text NOT NULL,
    route      text NOT NULL, -- its handler's subject, or empty
    stream     text NOT NULL,
    envelope   bytea NOT NULL,
    payload    bytea NOT NULL,
    PRIMARY KEY (track, position, rank, serial)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, vacuum_truncate = false);
CREATE INDEX queue_entries_by_task ON {schema}.queue_entries (task);

-- One row for each ordering key with entries, and for each task that has no such key.
CREATE TABLE {schema}.queue_tracks (
    id           uuid PRIMARY KEY,
    position     bigint NOT NULL, -- its first entry's
    consumer     text COLLATE "C" NOT NULL,
    scope        text COLLATE "C" NOT NULL,
    route        text COLLATE "C" NOT NULL, -- its first entry's
    ordering_key text NOT NULL, -- for display
    state        text COLLATE "C" NOT NULL, -- ready, taken, resting or blocked
    token        uuid, -- the lease of the copy that has taken it
    taken_at     timestamptz,
    until        timestamptz, -- the end of the lease, or of the rest
    -- Copies that took it and never reported back: how many, when the first did,
    -- and the last position that they may have run.
    lapses         integer NOT NULL DEFAULT 0,
    lapsed_at      timestamptz,
    lapsed_through bigint
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, vacuum_truncate = false);
CREATE INDEX queue_tracks_ready ON {schema}.queue_tracks (consumer, scope, route, position) WHERE state = 'ready';
CREATE INDEX queue_tracks_leased ON {schema}.queue_tracks (consumer, scope, route) WHERE until IS NOT NULL;
CREATE INDEX queue_tracks_blocked ON {schema}.queue_tracks (consumer, position) WHERE state = 'blocked';
