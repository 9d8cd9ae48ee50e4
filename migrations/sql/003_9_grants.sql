-- A role may do on a new table what it may do on task_pending or journal_effects.
DO $$ DECLARE statement text; BEGIN
    FOR statement IN
        SELECT format('GRANT %s ON {schema}.%I TO %s %s', privilege_type, added,
            CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
            CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
        FROM unnest({new tables}) added, pg_catalog.pg_class model, aclexplode(coalesce(model.relacl, acldefault('r', model.relowner)))
        WHERE model.oid IN ('{schema}.task_pending'::regclass, '{schema}.journal_effects'::regclass)
            AND grantee <> (SELECT oid FROM pg_catalog.pg_roles WHERE rolname = current_user)
    LOOP EXECUTE statement; END LOOP; END
$$;
