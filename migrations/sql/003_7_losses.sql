-- A relay, and a program that makes calls with no worker, must learn of commits that Postgres has lost.
-- Of a key, a relay needs to know only whether its task has come.
DO $$ DECLARE statement text; BEGIN
    FOR statement IN
        SELECT DISTINCT format('GRANT %s TO %s', privilege, CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
        FROM (VALUES
            ('{schema}.relay_outbox', 'DELETE', 'SELECT ON {schema}.recovery_losses, {schema}.recovery_old_roots, {schema}.task_consumers, {schema}.task_routes'),
            ('{schema}.relay_outbox', 'DELETE', 'SELECT (id, outcome, finished_at) ON {schema}.task_keys'),
            ('{schema}.journal_effects', 'INSERT', 'SELECT ON {schema}.recovery_losses')) AS gets(model, has, privilege)
        JOIN pg_catalog.pg_class ON oid = model::regclass, aclexplode(relacl)
        WHERE privilege_type = has AND grantee <> relowner
    LOOP EXECUTE statement; END LOOP; END
$$;
