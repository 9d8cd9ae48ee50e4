-- How long sent messages are kept, where that is not the default.
CREATE TABLE {schema}.relay_keeps (
    sender text PRIMARY KEY, -- a consumer, or '' for every sender that has no row
    keep   interval NOT NULL
);

-- Whoever purges sent messages needs it, also a role that only relays.
DO $$ DECLARE role text; BEGIN
    FOR role IN
        SELECT DISTINCT CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        FROM pg_catalog.pg_class, aclexplode(relacl)
        WHERE oid = '{schema}.relay_outbox_sent'::regclass AND privilege_type = 'DELETE' AND grantee <> relowner
    LOOP EXECUTE format('GRANT SELECT, INSERT, UPDATE, DELETE ON {schema}.relay_keeps TO %s', role)
    ; END LOOP; END
$$;
