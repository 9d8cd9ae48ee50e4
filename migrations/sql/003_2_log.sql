-- A worker's commits append their messages to its log, and its relay publishes them from
-- memory. A row is written once, and is also the copy that is kept of the sent message.
CREATE TABLE {schema}.relay_log (
    log            bigint,
    n              bigint,
    created_at     timestamptz NOT NULL DEFAULT now(),
    floor_created  bigint NOT NULL, -- these and the rest are as in relay_outbox
    floor_seq      bigint NOT NULL,
    floor_time     bigint NOT NULL,
    id             uuid NOT NULL,
    needs_listener boolean NOT NULL,
    floor_stream   text NOT NULL,
    consumer       text NOT NULL,
    scope          text NOT NULL,
    key            text NOT NULL,
    hop            text NOT NULL,
    parent         text NOT NULL,
    subject        text NOT NULL,
    envelope       bytea NOT NULL, -- without what the columns have
    payload        bytea NOT NULL,
    PRIMARY KEY (log, n)
);
CREATE INDEX log_by_age ON {schema}.relay_log (created_at);

-- A log's mark is its greatest upto. Every row up to the mark is in its floor's stream.
CREATE TABLE {schema}.relay_marks (
    log       bigint,
    upto      bigint,
    sent_at   timestamptz NOT NULL DEFAULT now(),
    consumer  text NOT NULL,
    positions bigint[] NOT NULL, -- in the stream, of the numbers that end at upto; 0 for one with no row
    PRIMARY KEY (log, upto)
);
CREATE INDEX marks_by_age ON {schema}.relay_marks (sent_at);

-- The logs that have, or may yet get, a row above their mark.
CREATE TABLE {schema}.relay_logs (
    id      bigint PRIMARY KEY, -- positive, and random, since a restore would hand a number out again
    due_at  timestamptz NOT NULL, -- the end of its worker's lease, or when a relay next sweeps it
    closed  boolean NOT NULL DEFAULT false, -- it has been taken over
    horizon xid -- every transaction that may have seen it open is older than this
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 500, vacuum_truncate = false);

CREATE VIEW {schema}.relay_logged AS
    SELECT m.*, l.due_at FROM {schema}.relay_logs l, LATERAL (
        SELECT * FROM {schema}.relay_log WHERE log = l.id
            AND n > coalesce((SELECT upto FROM {schema}.relay_marks WHERE log = l.id ORDER BY upto DESC LIMIT 1), 0) OFFSET 0) m
    WHERE l.id > 0;

CREATE VIEW {schema}.relay_unsent AS
    SELECT id, seq, created_at, not_before, due_at, token IS NOT NULL AND due_at > now() AS claimed, false AS logged, failures, floor_stream,
        consumer, scope, key, hop, parent, subject, ordering_key, reason, error, envelope, payload FROM {schema}.relay_outbox
    UNION ALL SELECT id, n, created_at, created_at, due_at, due_at > now(), true, 0, floor_stream,
        consumer, scope, key, hop, parent, subject, NULL, NULL, NULL, envelope, payload FROM {schema}.relay_logged;

-- The condition is outside the union, so that Postgres can merge the two indexes by age.
CREATE VIEW {schema}.relay_sent AS SELECT * FROM (
    SELECT id, seq, created_at, sent_at, stream_seq, unverified, stream,
        consumer, scope, key, hop, parent, subject, ordering_key, envelope, payload FROM {schema}.relay_outbox_sent
    UNION ALL SELECT id, n, created_at,
        (SELECT sent_at FROM {schema}.relay_marks WHERE log = m.log AND upto >= m.n ORDER BY upto LIMIT 1),
        (SELECT positions[cardinality(positions) - (upto - m.n)] FROM {schema}.relay_marks WHERE log = m.log AND upto >= m.n ORDER BY upto LIMIT 1),
        false, floor_stream, consumer, scope, key, hop, parent, subject, NULL::text, envelope, payload FROM {schema}.relay_log m) kept
    WHERE sent_at IS NOT NULL;

-- A relay takes over logs and purges them, and an operator erases and republishes. Whoever
-- may read, change or remove the outbox's messages may do so in the logs.
DO $$ DECLARE statement text; BEGIN
    FOR statement IN
        SELECT DISTINCT format('GRANT %s ON %s TO %s', privilege, tables, CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
        FROM pg_catalog.pg_class, aclexplode(relacl) JOIN (VALUES
            ('SELECT', 'SELECT', '{schema}.relay_log, {schema}.relay_marks, {schema}.relay_logs, {schema}.relay_logged, {schema}.relay_unsent, {schema}.relay_sent'),
            ('DELETE', 'UPDATE, DELETE', '{schema}.relay_log, {schema}.relay_marks, {schema}.relay_logs'),
            ('DELETE', 'INSERT', '{schema}.relay_outbox')) AS gets(has, privilege, tables) ON has = privilege_type
        WHERE oid = '{schema}.relay_outbox'::regclass AND grantee <> relowner
    LOOP EXECUTE statement; END LOOP; END
$$;

-- The first version of a key's row is dead once its task commits. Postgres reclaims it
-- when the page is nearly full, and never if inserts leave the page earlier.
ALTER TABLE {schema}.task_keys SET (fillfactor = 100);
