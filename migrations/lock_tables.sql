-- Locks the tables that the statements below change, all or none, while workers run.
--
-- The first, weak lock stops no writer, and moves autovacuum out of the way.
-- Writers do queue behind a request for the strong lock, so each try is short.
-- Once a try holds one table, it waits for the others only until half of
-- deadlock_timeout has passed since it began. So it gives way before Postgres
-- would abort a transaction that takes the tables in another order.
DO $$
DECLARE
    tables regclass[] := {tables}::regclass[];
    wanted regclass;
    saved_timeout text := current_setting('lock_timeout');
    patience interval := least(current_setting('deadlock_timeout')::interval / 2, '500 ms');
    first_wait interval := patience / 2;
    give_up timestamptz := clock_timestamp() + interval '{limit}';
    try_began timestamptz;
    wait interval;
BEGIN
    PERFORM set_config('lock_timeout', '{limit}', true), set_config('idle_in_transaction_session_timeout', '10s', true);
    FOREACH wanted IN ARRAY tables LOOP
        EXECUTE format('LOCK TABLE %s IN SHARE UPDATE EXCLUSIVE MODE', wanted);
    END LOOP;
    LOOP
        try_began := clock_timestamp();
        wait := first_wait;
        BEGIN
            FOREACH wanted IN ARRAY tables LOOP
                PERFORM set_config('lock_timeout', greatest(extract(epoch FROM wait) * 1000, 1)::int::text, true);
                EXECUTE format('LOCK TABLE %s IN ACCESS EXCLUSIVE MODE', wanted);
                wait := try_began + patience - clock_timestamp();
            END LOOP;
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            IF clock_timestamp() > give_up THEN
                RAISE lock_not_available USING MESSAGE = format(
                    'table %s stayed busy for {limit}, and nothing was changed. Let its long transactions or dumps end, and migrate again', wanted);
            END IF;
        END;
        PERFORM pg_sleep(extract(epoch FROM first_wait) * (1 + random()));
        first_wait := least(first_wait * 1.25, '2 s');
    END LOOP;
    PERFORM set_config('lock_timeout', saved_timeout, true);
END
$$;
