-- A role gets on each table of this version what it may do on pending, so that a
-- worker with few privileges goes on working.
--
-- Some migration tools end a statement at a semicolon that ends a line, so a
-- block has none there.
DO $$ DECLARE statement text; BEGIN
    FOR statement IN
        SELECT format('GRANT %s ON %s TO %s', acl.privilege_type, added.oid::regclass,
            CASE WHEN acl.grantee = 0 THEN 'PUBLIC' ELSE acl.grantee::regrole::text END)
        FROM pg_catalog.pg_class model, aclexplode(model.relacl) acl, pg_catalog.pg_class added
        WHERE model.oid = '{schema}.pending'::regclass
            AND added.relnamespace = model.relnamespace AND added.relkind = 'r' AND acl.grantee <> added.relowner
            AND added.xmin = pg_current_xact_id()::xid -- This transaction has made or changed it.
            AND added.relname NOT IN ('migrations', 'keys', 'pending', 'attempts', 'outbox', 'outbox_sent', 'effects', 'pauses',
                'memos', 'audit', 'consumers', 'activity')
    LOOP EXECUTE statement; END LOOP; END
$$;
