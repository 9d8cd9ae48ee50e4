-- When a message got the reason that it is stuck for. It is NULL for one that was stuck before this version.
ALTER TABLE {schema}.relay_outbox ADD stuck_at timestamptz;
