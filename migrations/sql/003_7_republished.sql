-- A message that is sent again keeps its seq, and so is ahead of where a relay may think its line begins.
ALTER TABLE {schema}.relay_outbox ADD republished boolean NOT NULL DEFAULT false;
CREATE INDEX outbox_republished ON {schema}.relay_outbox (seq) WHERE republished;
