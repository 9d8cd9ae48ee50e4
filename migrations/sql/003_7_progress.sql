-- One row for each key that has progress. Its writers take turns at it, so the key's
-- events commit in the order of their numbers.
CREATE TABLE {schema}.progress_logs (
    id         uuid PRIMARY KEY,
    scope      text NOT NULL,
    key        text NOT NULL,
    tasks      uuid[] NOT NULL, -- those that have written, and are not purged
    epoch      int NOT NULL DEFAULT 0, -- how many times some have been purged
    -- The numbers that the latest run has used, and those of earlier runs. A run starts from
    -- the clock, so a number that was lost in a restore is in none of these.
    first_seq  bigint NOT NULL,
    last_seq   bigint NOT NULL,
    earlier    int8range[] NOT NULL DEFAULT '{}',
    written_at timestamptz NOT NULL DEFAULT now(),
    woke_at    timestamptz NOT NULL DEFAULT now() -- the last write that followed a silence
) WITH (fillfactor = 50);
CREATE INDEX progress_logs_by_key ON {schema}.progress_logs (key);
CREATE INDEX progress_logs_by_waking ON {schema}.progress_logs (woke_at);
CREATE INDEX progress_logs_emptied ON {schema}.progress_logs (id) WHERE tasks = '{}';

-- A row with no value is a reset. It takes the place of its stream's rows from its index on.
CREATE TABLE {schema}.progress_events (
    log    uuid NOT NULL,
    seq    bigint NOT NULL,
    task   uuid NOT NULL,
    index  int NOT NULL,
    stream text NOT NULL,
    value  bytea,
    PRIMARY KEY (log, seq)
);

-- What a memo or a call has written, for the reruns that replay it.
CREATE TABLE {schema}.progress_steps (
    log    uuid NOT NULL,
    task   uuid NOT NULL,
    step   uuid NOT NULL,
    events bytea NOT NULL,
    PRIMARY KEY (log, task, step)
);
