-- When a message got the reason that it is stuck for. It is NULL for one that was stuck before this version.
ALTER TABLE {schema}.relay_outbox ADD stuck_at timestamptz;

-- What an operator's tools need of an effect's declaration: its Settle, and the shape of its
-- output. A caller notes them when it finds the outcome unknown, so most records have neither.
ALTER TABLE {schema}.journal_effects ADD settle interval, ADD shape bytea;
