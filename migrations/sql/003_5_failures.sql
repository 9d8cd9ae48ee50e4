-- The tries of a task's steps that failed and did nothing, if the run went on after them.
CREATE TABLE {schema}.journal_failures (
    id         uuid PRIMARY KEY,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    consumer   text NOT NULL,
    scope      text NOT NULL,
    key        text NOT NULL,
    hop        text NOT NULL,
    name       text NOT NULL, -- for people, such as 'effect charge (deposit)'
    step       uuid, -- the id of the effect or the memo
    within     uuid, -- the tries of the steps that it was inside
    try        integer NOT NULL DEFAULT 0, -- how often the step had failed before in that run
    -- open is replayed if a follower stands. released and returned are tried again. The followers of
    -- returned may be reached in any order, and those of forgiven, which an operator writes, need not be.
    state      text NOT NULL,
    followers  uuid[] NOT NULL, -- the steps that began next, and the next failure
    error      bytea NOT NULL DEFAULT '',
    traits     bytea NOT NULL DEFAULT '' -- its class, and what errors.Is and errors.As find in it
);
CREATE INDEX failures_by_key ON {schema}.journal_failures (key);
CREATE INDEX failures_by_age ON {schema}.journal_failures (consumer, created_at);

-- A run must reach the messages and transactions of earlier runs, unless it replays a step that
-- they were inside. Waits note the same, since a replayed memo has had their answers. NULL is for
-- memos, and for rows of which this is not known.
ALTER TABLE {schema}.journal_waits ADD inside uuid[];
ALTER TABLE {schema}.journal_memos ADD inside uuid[],
    ADD question bytea, -- a hash of the request to a model that it answers; NULL matches any
    ADD overlapped boolean NOT NULL DEFAULT false, -- another request of its name was under way beside it
    ADD took interval,
    ADD request bytea; -- the fingerprint of the HTTP or gRPC request that made it; NULL matches any

-- Version 1 did not record which memo a call was inside. It can be any that was stored after it.
UPDATE {schema}.journal_effects e SET inside = ARRAY(SELECT id FROM {schema}.journal_memos m
    WHERE (m.key, m.scope, m.consumer, m.hop) = (e.key, e.scope, e.consumer, e.hop) AND m.created_at > e.created_at)
FROM {schema}.task_pending p
WHERE (p.key, p.scope, p.consumer, p.hop) = (e.key, e.scope, e.consumer, e.hop) AND NOT p.aside AND e.inside IS NULL
    AND e.created_at < (SELECT applied_at FROM {schema}.migrations WHERE version = 2) IS NOT FALSE;

-- A failed call that a standing one has followed is fixed if its task is waiting. Otherwise it is tried again.
WITH calls AS (
    SELECT p.id AS task, p.consumer AS task_consumer, p.scope AS task_scope, p.key AS task_key, p.hop AS task_hop,
        p.state = 'waiting' OR p.waits IS NOT NULL OR p.reason = 'woken' AS waiting, e.*
    FROM {schema}.task_pending p, LATERAL (
        SELECT id FROM {schema}.journal_effects WHERE (key, scope, consumer, hop) = (p.key, p.scope, p.consumer, p.hop)
        UNION SELECT effect FROM {schema}.journal_effect_callers WHERE task = p.id) own
    JOIN {schema}.journal_effects e USING (id)
    WHERE NOT p.aside AND e.undoes IS NULL)
INSERT INTO {schema}.journal_failures (id, created_at, consumer, scope, key, hop, name, step, state, followers, error)
SELECT gen_random_uuid(), f.updated_at, f.task_consumer, f.task_scope, f.task_key, f.task_hop, format('effect %s (%s)', f.name, f.label), f.id,
    CASE WHEN f.waiting THEN 'open' ELSE 'returned' END, array_agg(later.id),
    convert_to(format('semel: effect %s (%s) of key "%s": %s', f.name, f.label, f.key, f.error), 'UTF8')
FROM calls f JOIN calls later ON later.task = f.task AND later.updated_at > f.created_at AND later.state IN ('calling', 'unknown', 'done')
WHERE f.state = 'failed' AND f.attempt > 0 AND NOT f.approved
GROUP BY f.task, f.task_consumer, f.task_scope, f.task_key, f.task_hop, f.waiting, f.id, f.updated_at, f.name, f.label, f.key, f.error
HAVING NOT f.waiting OR max(later.updated_at) > f.updated_at;

-- When the stream stored a finished task's message, and when the task got its row in task_pending.
-- Both are NULL for one that never had a row, whose claim would otherwise be larger.
ALTER TABLE {schema}.task_keys ADD stored_at timestamptz, ADD begun_at timestamptz;
