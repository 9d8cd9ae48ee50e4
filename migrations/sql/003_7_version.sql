-- A program with no worker calls this in each transaction, so every later version must keep it.
CREATE FUNCTION {schema}.require_version(needed integer) RETURNS void LANGUAGE plpgsql STABLE
AS $$ DECLARE has integer := (SELECT coalesce(max(version), 0) FROM {schema}.migrations); BEGIN
    IF has <> needed THEN RAISE EXCEPTION USING ERRCODE = 'SM009', MESSAGE = format(
        'schema %s is at version %s and this release needs %s; %s', trim('{schema}', '"'), has, needed,
        CASE WHEN has > needed THEN 'build this program with the release that migrated it' ELSE 'call migrations.Up or run `semel migrate`' END)
    ; END IF; END
$$;

-- This reaches only the roles that may use the schema, among them one that only enqueues.
GRANT SELECT ON {schema}.migrations TO PUBLIC;
GRANT EXECUTE ON FUNCTION {schema}.require_version TO PUBLIC;
