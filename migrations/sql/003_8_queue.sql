-- task_pending becomes the one queue. A message that has been acked and has not claimed
-- its key is a row there too, set aside and in the state 'queued'.
ALTER TABLE {schema}.task_pending
    -- A row waits in the turn of its scope, route and priority. The route is its handler's
    -- subject, and NULL if a copy that takes no turns has written the row.
    ADD route        text,
    ADD priority     integer NOT NULL DEFAULT 0,
    ADD ordering_key text, -- for display; NULL if no copy has been asked for it
    -- A track is the rows of one ordering key, in the order of the next three columns.
    ADD track        uuid,
    ADD position     bigint, -- shared with the task's copies, and with the descendants that it awaits
    ADD rank         integer, -- below its ancestor's for a descendant, and otherwise 0
    ADD serial       bigint,
    ADD behind       boolean NOT NULL DEFAULT false, -- it is not its track's head, or has yet to be placed
    -- For a row that is set aside: if a key that was seen at this time may have been
    -- purged, so may this task's. NULL stands for stored_at.
    ADD unrun_at     timestamptz;

CREATE SEQUENCE {schema}.queued_positions;
GRANT USAGE ON SEQUENCE {schema}.queued_positions TO PUBLIC; -- Only to roles that may use the schema, that is.
SELECT setval('{schema}.queued_positions', coalesce(max(placed), 0) + 1) FROM {schema}.queued_consumers;

ALTER TABLE {schema}.queued_consumers DROP placed, DROP adopted,
    ADD ordered_until timestamptz, -- a copy with ordering keys is alive until then
    ADD unordered     bigint NOT NULL DEFAULT 0, -- how often a copy without them has said that it runs tasks, since that was made good
    ADD intake_from   bigint NOT NULL DEFAULT 0; -- queued_intake has no lower sequence
UPDATE {schema}.queued_consumers SET ordered_until = now();

-- A row asks a worker to see which of a track's rows, from a position on, is its head. Whoever
-- ends or parks a head adds one in the same commit.
CREATE TABLE {schema}.queued_vacancies (
    seq      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    consumer text NOT NULL,
    track    uuid NOT NULL,
    position bigint NOT NULL,
    due_at   timestamptz NOT NULL DEFAULT clock_timestamp()
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);
CREATE INDEX vacancies_by_due ON {schema}.queued_vacancies (consumer, due_at);

-- The text that an envelope has at an offset, behind its length as a varint.
CREATE FUNCTION {schema}.envelope_text(envelope bytea, at integer) RETURNS text LANGUAGE plpgsql STRICT AS $$
    DECLARE size integer := 0; shift integer := 0; BEGIN LOOP
        size := size + ((get_byte(envelope, at) & 127) << shift); at := at + 1; shift := shift + 7
        ; EXIT WHEN get_byte(envelope, at - 1) < 128; END LOOP
    ; RETURN encode(substr(envelope, at + 1, size), 'escape'); END
$$;

-- A parked task that had yet to be placed is placed anew by the first worker.
WITH asking AS (DELETE FROM {schema}.queued_intake WHERE parked IS NOT NULL RETURNING parked, due)
UPDATE {schema}.task_pending SET due_at = now() WHERE id IN (SELECT parked FROM asking WHERE due) AND state = 'retrying';
ALTER TABLE {schema}.queued_intake DROP arrival, DROP parked, DROP due,
    ADD parked   boolean NOT NULL DEFAULT false, -- the task has a row in task_pending, which has the message
    ADD priority integer NOT NULL DEFAULT 0,
    ADD hop      text NOT NULL DEFAULT '',
    ADD subject  text NOT NULL DEFAULT '';
UPDATE {schema}.queued_intake SET subject = {schema}.envelope_text(envelope, 1),
    hop = coalesce({schema}.envelope_text(envelope, nullif(position('\011Semel-Hop'::bytea IN envelope), 0) + 9), '');

WITH entries AS MATERIALIZED (
    SELECT e.*, t.consumer, t.scope, t.ordering_key, CASE WHEN t.ordering_key <> '' THEN t.id END AS to_track,
        CASE WHEN e.position <= t.lapsed_through THEN t.lapses ELSE 0 END AS crashes,
        (SELECT id FROM {schema}.task_pending p WHERE p.id IN (e.task, e.parked)
            AND p.stream_seq = e.stream_seq AND p.stored_at = e.stored_at AND p.state <> 'conflict' ORDER BY aside LIMIT 1) AS pending
    FROM {schema}.queued_entries e JOIN {schema}.queued_tracks t ON t.id = e.track),
unfinished AS MATERIALIZED (
    SELECT *, to_track IS NOT NULL AND row_number() OVER (PARTITION BY track ORDER BY position, rank, serial) > 1 AS behind
    FROM entries WHERE pending IS NOT NULL OR parked IS NULL),
parked AS (
    UPDATE {schema}.task_pending p SET route = e.route, ordering_key = e.ordering_key, track = e.to_track, position = e.position, rank = e.rank,
        serial = e.serial, behind = e.behind, unrun_at = coalesce(e.unrun_at, 'infinity'),
        due_at = CASE WHEN e.due AND p.state = 'retrying' THEN now() ELSE p.due_at END
    FROM unfinished e WHERE p.id = e.pending)
INSERT INTO {schema}.task_pending (id, aside, consumer, scope, key, hop, state, reason, error, attempts, stalls, crashes, abandoning, due_at,
    subject, envelope, payload, stream, stream_seq, stored_at, route, ordering_key, track, position, rank, serial, behind, unrun_at)
SELECT gen_random_uuid(), true, consumer, scope, key,
    coalesce({schema}.envelope_text(envelope, nullif(position('\011Semel-Hop'::bytea IN envelope), 0) + 9), ''),
    'queued', '', '', 0, 0, crashes, false, CASE WHEN NOT behind THEN clock_timestamp() END,
    {schema}.envelope_text(envelope, 1), envelope, payload, stream, stream_seq, stored_at,
    route, ordering_key, to_track, position, rank, serial, behind, coalesce(unrun_at, 'infinity')
FROM (SELECT * FROM unfinished WHERE pending IS NULL ORDER BY serial) e;

DROP TABLE {schema}.queued_entries, {schema}.queued_tracks;
DROP FUNCTION {schema}.envelope_text(bytea, integer);

-- The expressions keep statements that are for these indexes off pending_by_due, which the
-- planner thinks as good while the table is empty.
CREATE INDEX pending_by_turn ON {schema}.task_pending (consumer, scope, route, priority, coalesce(due_at, 'infinity'))
    WHERE route IS NOT NULL AND NOT behind;
CREATE INDEX pending_by_lease ON {schema}.task_pending (consumer, scope, route, coalesce(due_at, 'infinity'))
    WHERE route IS NOT NULL AND token IS NOT NULL;
CREATE INDEX pending_by_track ON {schema}.task_pending (track, position, rank, serial) WHERE track IS NOT NULL;

-- Whoever may end a task must be able to leave a vacancy.
DO $$ DECLARE role text; BEGIN
    FOR role IN
        SELECT DISTINCT CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        FROM pg_catalog.pg_class, aclexplode(relacl)
        WHERE oid = '{schema}.task_pending'::regclass AND privilege_type = 'DELETE' AND grantee <> relowner
    LOOP EXECUTE format('GRANT INSERT ON {schema}.queued_vacancies TO %s', role)
    ; END LOOP; END
$$;
