-- A commit with many messages writes one of them to the outbox, and the rest to one
-- row here, which is far less to write and to delete. They share that carrier's claim.
-- If anything befalls the carrier before they are all sent, they become ordinary rows
-- of the outbox. A trigger sees to that, so a relay of version 1 finds them too.
ALTER TABLE {schema}.outbox ADD COLUMN carries boolean NOT NULL DEFAULT false;

CREATE TYPE {schema}.bundled_message AS (id uuid, key text, parent text, subject text, envelope bytea, payload bytea);

CREATE TABLE {schema}.outbox_bundles (
    carrier       uuid PRIMARY KEY, -- its row gave all the columns but the last
    seq           bigint NOT NULL,
    created_at    timestamptz NOT NULL,
    due_at        timestamptz NOT NULL,
    token         uuid NOT NULL,
    floor_created bigint NOT NULL,
    floor_seq     bigint NOT NULL,
    floor_time    bigint NOT NULL,
    floor_stream  text NOT NULL,
    consumer      text NOT NULL,
    scope         text NOT NULL,
    messages      {schema}.bundled_message[] NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, vacuum_truncate = false,
    toast.autovacuum_vacuum_scale_factor = 0, toast.autovacuum_vacuum_threshold = 5000);

-- lz4 is several times quicker than the default. Postgres has it from version 14, in most builds.
DO $$ BEGIN
    IF EXISTS (SELECT FROM pg_catalog.pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY (enumvals))
    THEN EXECUTE 'ALTER TABLE {schema}.outbox_bundles ALTER messages SET COMPRESSION lz4'; END IF; END
$$;

CREATE VIEW {schema}.outbox_bundled AS
    SELECT m.id, b.seq + m.ordinality AS seq, b.created_at, b.due_at, b.token, b.floor_created, b.floor_seq, b.floor_time,
        b.floor_stream, b.consumer, b.scope, m.key, m.parent, m.subject, m.envelope, m.payload, b.carrier
    FROM {schema}.outbox_bundles b, unnest(b.messages) WITH ORDINALITY m;

-- It has its owner's rights, since a role that only relays may not insert messages.
-- The carrier is locked before its bundle, as it is by everyone.
CREATE FUNCTION {schema}.unbundle(uuid) RETURNS void LANGUAGE sql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT FROM {schema}.outbox WHERE id = $1 FOR UPDATE
    ; SELECT FROM {schema}.outbox_bundles WHERE carrier = $1 FOR UPDATE
    ; INSERT INTO {schema}.outbox (id, seq, created_at, not_before, due_at, token, floor_created, floor_seq, floor_time,
            floor_stream, consumer, scope, key, hop, parent, subject, envelope, payload) OVERRIDING SYSTEM VALUE
        SELECT id, seq, created_at, created_at, greatest(due_at, now()), token, floor_created, floor_seq, floor_time,
            floor_stream, consumer, scope, key, '', parent, subject, envelope, payload
        FROM {schema}.outbox_bundled WHERE carrier = $1
    ; DELETE FROM {schema}.outbox_bundles WHERE carrier = $1
$$;

CREATE FUNCTION {schema}.unbundle_carried() RETURNS trigger LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS $$ BEGIN PERFORM {schema}.unbundle(OLD.id); RETURN NULL; END $$;

CREATE TRIGGER unbundle AFTER UPDATE OR DELETE ON {schema}.outbox
    FOR EACH ROW WHEN (OLD.carries) EXECUTE FUNCTION {schema}.unbundle_carried();
