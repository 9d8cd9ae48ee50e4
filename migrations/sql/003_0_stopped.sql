-- No copy may run through this migration. The lock keeps one from starting meanwhile.
--
-- Some migration tools end a statement at a semicolon that ends a line, so a
-- block has none there.
DO $$ DECLARE alive text; BEGIN
    LOCK TABLE {schema}.copies
    ; SELECT string_agg(format('%s on %s (process %s)', trim(kind || ' ' || consumer), host, pid), ', ' ORDER BY kind, consumer, host, pid)
        INTO alive FROM {schema}.copies WHERE alive_until > clock_timestamp()
    ; IF alive IS NOT NULL THEN RAISE object_in_use USING MESSAGE = format(
        'these copies are still running: %s. Stop them, and migrate again; one that was killed counts as running for up to 92 seconds', alive)
    ; END IF; END
$$;
