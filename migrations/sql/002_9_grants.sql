-- Roles keep working with the privileges that they were given for version 1. On
-- each new table a role gets what it may do on pending. A role that only sends,
-- relays or makes calls has nothing there, so outbox and effects are models too,
-- for the tables that belong with them. A new function may be called by those
-- who may call fail. An operator, who may change a task but add none, must be able
-- to ask for a wake-up.
--
-- Some migration tools end a statement at a semicolon that ends a line, so a
-- block has none there.
DO $$ DECLARE statement text; BEGIN
    FOR statement IN
        SELECT format('GRANT %s ON %s TO %s %s', privilege_type, object,
            CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
            CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
        FROM (
            SELECT format('TABLE {schema}.%I', added) AS object, acl.*
            FROM unnest({new tables}) added, pg_catalog.pg_class model,
                aclexplode(coalesce(model.relacl, acldefault('r', model.relowner))) acl
            WHERE model.oid = '{schema}.pending'::regclass
                OR model.oid = '{schema}.outbox'::regclass AND added ~ '^(outbox|copies$)'
                OR model.oid = '{schema}.effects'::regclass AND added ~ '^(effect|pause)'
            UNION ALL
            SELECT 'TABLE {schema}.wakeups', acl.grantor, acl.grantee, 'INSERT', acl.is_grantable
            FROM pg_catalog.pg_class model, aclexplode(model.relacl) acl
            WHERE model.oid = '{schema}.pending'::regclass AND acl.privilege_type = 'UPDATE'
            UNION ALL
            SELECT 'FUNCTION ' || added.oid::regprocedure, acl.*
            FROM pg_catalog.pg_proc added, pg_catalog.pg_proc model,
                aclexplode(coalesce(model.proacl, acldefault('f', model.proowner))) acl
            WHERE model.oid = '{schema}.fail(text)'::regprocedure
                AND added.pronamespace = model.pronamespace AND added.proname = ANY ({new functions})
        ) copied
        WHERE grantee <> (SELECT oid FROM pg_catalog.pg_roles WHERE rolname = current_user)
    LOOP EXECUTE statement; END LOOP; END
$$;
