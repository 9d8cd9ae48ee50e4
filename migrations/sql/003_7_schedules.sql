-- A worker moves next_tick on in the transaction that adds the tick to the outbox.
CREATE TABLE {schema}.schedules (
    scope       text NOT NULL,
    name        text NOT NULL,
    cron        text NOT NULL,
    zone        text NOT NULL,
    earlier     jsonb NOT NULL, -- the timings from before a change, while ticks of theirs are owed
    subject     text NOT NULL,
    payload     bytea NOT NULL,
    latest_only boolean NOT NULL,
    overlap     boolean NOT NULL,
    next_tick   timestamptz NOT NULL, -- the oldest tick that has not been sent
    last_tick   timestamptz,
    last_key    text, -- of the last tick, unless that went to another subject
    sent_by     timestamptz, -- set while the next tick waits for a consumer to read the last, which was in its stream by then
    looks       integer NOT NULL DEFAULT 0, -- how often the next tick was found to wait
    look_at     timestamptz NOT NULL, -- when a worker next looks
    error       text NOT NULL DEFAULT '', -- why the last look could make no tick
    PRIMARY KEY (scope, name)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);
CREATE INDEX schedules_by_look ON {schema}.schedules (look_at);
CREATE INDEX schedules_unread ON {schema}.schedules (sent_by) WHERE sent_by IS NOT NULL;

-- What each consumer reads, as its workers have it from the broker. Postgres has no other
-- trace of a task that is in its stream, or in its first transaction.
CREATE TABLE {schema}.schedule_consumers (
    name            text PRIMARY KEY,
    stream_subjects text NOT NULL, -- this and the next are regular expressions
    filter          text NOT NULL,
    acked_until     timestamptz NOT NULL -- every message that was stored by then has been acked
);

-- Empty, except under semeltest. Then it has the time by which ticks are due.
CREATE TABLE {schema}.schedule_clock (at timestamptz PRIMARY KEY);

-- Whoever may act as an operator may set schedules.
DO $$ DECLARE role text; BEGIN
    FOR role IN
        SELECT DISTINCT CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        FROM pg_catalog.pg_class, aclexplode(relacl)
        WHERE oid = '{schema}.admin_audit'::regclass AND privilege_type = 'INSERT' AND grantee <> relowner
    LOOP EXECUTE format('GRANT INSERT, UPDATE, DELETE ON {schema}.schedules TO %s', role)
    ; END LOOP; END
$$;
