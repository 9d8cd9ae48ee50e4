ALTER TABLE {schema}.task_consumers
    ADD filter     text[], -- on these subjects its durable has passed over no message; NULL until its worker has started
    ADD alongside  text[] NOT NULL DEFAULT '{}', -- the consumers whose messages it is meant to take too
    ADD started_at timestamptz, -- its worker's first start, if that was with this version
    ADD adopted_at bigint, -- if Semel did not create its durable: a time at which that one's stream existed, as in recovery_beats
    ADD renamed_to text,
    ADD renamed_at timestamptz; -- NULL until the new name has all its keys

-- The year 1970 stands for a handler that its consumer has had from the first.
ALTER TABLE {schema}.task_routes ADD added_at timestamptz NOT NULL DEFAULT now();

-- Set once recovery_old_roots has the roots of all the messages whose tasks may have been lost.
ALTER TABLE {schema}.recovery_losses ADD roots_noted boolean NOT NULL DEFAULT false;
UPDATE {schema}.recovery_losses SET roots_noted = true WHERE recovered_at IS NOT NULL;

-- A time at which the stream existed. One that began later has been made anew.
ALTER TABLE {schema}.recovery_beats RENAME stream_created TO stream_seen;
