-- cancelled is the reason of a cancel. A key that is cancelled before its task
-- has come is stored as abandoned, with no finished_at. handed_to lists the hops
-- of the task's handoffs.
ALTER TABLE {schema}.keys ADD cancelled text, ADD handed_to text[];

-- waits lists what the task is parked on. A task in the state 'waiting' has no
-- due_at, so that only a release which knows of waits ever takes it.
ALTER TABLE {schema}.pending ADD waits uuid[], ADD discarding boolean NOT NULL DEFAULT false;

-- One row for each named step of package await.
CREATE TABLE {schema}.waits (
    id         uuid PRIMARY KEY,
    task       uuid NOT NULL,
    consumer   text NOT NULL,
    scope      text NOT NULL,
    key        text NOT NULL,
    hop        text NOT NULL,
    kind       text NOT NULL, -- sleep, signal, first or children; start or emit, which send a message
    name       text NOT NULL,
    answers    uuid[] NOT NULL, -- children needs all of them, and the others any
    created_at timestamptz NOT NULL DEFAULT now(), -- also that of the message which it sends
    deadline   timestamptz,
    ended_at   timestamptz,
    winner     text -- what ended it, such as 'signal approval' or 'timer'
);
CREATE INDEX waits_by_key ON {schema}.waits (key);
CREATE INDEX waits_by_age ON {schema}.waits (consumer, created_at);

-- What a wait can be for. A row is settled once.
CREATE TABLE {schema}.answers (
    id         uuid PRIMARY KEY,
    scope      text NOT NULL,
    key        text NOT NULL, -- of the task that is answered
    kind       text NOT NULL, -- signal, child, or cancel for one that came before its task
    name       text NOT NULL,
    state      text NOT NULL, -- open; given; closed by a timeout; a child's may be dead, abandoned or discarded
    child      text, -- the child's key
    waiters    uuid[] NOT NULL DEFAULT '{}', -- the open waits, which settling it wakes
    shape      bytea, -- what the signal's payload must look like
    taken      boolean NOT NULL DEFAULT false, -- a wait has ended with it
    value      bytea,
    error      text NOT NULL DEFAULT '',
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    closes_at  timestamptz,
    settled_at timestamptz
);
CREATE INDEX answers_by_key ON {schema}.answers (key);
CREATE INDEX answers_by_age ON {schema}.answers (created_at);

-- A row asks a worker to see whether a parked task can go on. Both the
-- transaction that settles an answer and the one that parks the task add one, so
-- that of the later is seen after both have committed.
CREATE TABLE {schema}.wakeups (
    seq      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    task     uuid NOT NULL,
    consumer text NOT NULL,
    due_at   timestamptz NOT NULL DEFAULT now(),
    timer    boolean NOT NULL DEFAULT false -- it was set for later, by the last look at the task
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);
CREATE INDEX wakeups_by_due ON {schema}.wakeups (consumer, due_at);
CREATE INDEX wakeups_timers ON {schema}.wakeups (task) WHERE timer;

-- What became of each signal and cancel, for a key's timeline.
CREATE TABLE {schema}.receipts (
    seq     bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at      timestamptz NOT NULL DEFAULT clock_timestamp(),
    scope   text NOT NULL,
    key     text NOT NULL,
    kind    text NOT NULL, -- signal or cancel
    name    text NOT NULL,
    receipt text NOT NULL, -- as its sender was told, or 'refused' by a wait that could not decode it
    detail  text NOT NULL
);
CREATE INDEX receipts_by_key ON {schema}.receipts (key);
CREATE INDEX receipts_by_age ON {schema}.receipts (at);

-- The consumers that have workers, in one row. A cancel locks it, so a consumer's
-- first worker either is told of the cancel or finds it stored.
CREATE TABLE {schema}.roster (
    id        boolean PRIMARY KEY DEFAULT true CHECK (id),
    consumers text[] NOT NULL,
    hooked    text[] NOT NULL DEFAULT '{}' -- those with an OnEnd hook
);
INSERT INTO {schema}.roster (consumers) SELECT ARRAY(SELECT name FROM {schema}.consumers WHERE stream <> '');
