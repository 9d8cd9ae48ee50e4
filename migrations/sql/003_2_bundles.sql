-- A bundle has a claim of its own. A relay takes apart one whose claim has lapsed.
DROP TRIGGER unbundle ON {schema}.relay_outbox;
DROP FUNCTION {schema}.unbundle_carried(), {schema}.unbundle(uuid);
ALTER TABLE {schema}.relay_outbox DROP carries;

ALTER TABLE {schema}.relay_bundles RENAME carrier TO id;
ALTER TABLE {schema}.relay_bundles ALTER seq ADD GENERATED ALWAYS AS IDENTITY;
ALTER VIEW {schema}.relay_bundled RENAME COLUMN carrier TO bundle;
CREATE INDEX bundles_by_due ON {schema}.relay_bundles (due_at);

-- Whoever may remove messages from the outbox, a relay or an operator, must be able to take bundles apart.
DO $$ DECLARE role text; BEGIN
    FOR role IN
        SELECT DISTINCT CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        FROM pg_catalog.pg_class, aclexplode(relacl)
        WHERE oid = '{schema}.relay_outbox'::regclass AND privilege_type = 'DELETE' AND grantee <> relowner
    LOOP EXECUTE format('GRANT INSERT ON {schema}.relay_outbox TO %s', role)
        ; EXECUTE format('GRANT SELECT, UPDATE, DELETE ON {schema}.relay_bundles TO %s', role)
    ; END LOOP; END
$$;
