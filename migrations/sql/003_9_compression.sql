-- Large values are compressed as they are written, and lz4 is about ten times as quick as the default. Postgres has it
-- from version 14, in most builds. This rewrites nothing, and what is stored already can still be read.
DO $$ DECLARE statement text; BEGIN
    FOR statement IN
        SELECT format('ALTER TABLE {schema}.%I ALTER %I SET COMPRESSION lz4', relname, attname)
        FROM pg_catalog.pg_class t JOIN pg_catalog.pg_attribute ON attrelid = t.oid
        WHERE relnamespace = '{schema}'::regnamespace AND relkind = 'r' AND NOT attisdropped AND atttypid = 'bytea'::regtype
            AND relname = ANY ({new tables} || '{task_keys, task_pending, queued_intake, relay_outbox, relay_outbox_sent, journal_effects, journal_memos, journal_answers}'::text[])
            AND EXISTS (SELECT FROM pg_catalog.pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY (enumvals))
    LOOP EXECUTE statement; END LOOP; END
$$;
