-- Who made a call through `semel mcp`. A call with no row here is from schema
-- version 2, which has a guess at its caller for a scope.
CREATE TABLE {schema}.gateway_calls (
    effect uuid PRIMARY KEY REFERENCES {schema}.journal_effects ON DELETE CASCADE,
    asker  jsonb -- a hash of each header or variable; NULL if the call's scope says who
);

-- An answer that did not reach its client is found by its call, whatever has been called since.
ALTER TABLE {schema}.gateway_requests DROP COLUMN caller, DROP COLUMN sent, ADD COLUMN fingerprint bytea;
UPDATE {schema}.gateway_requests r SET fingerprint = (SELECT fingerprint FROM {schema}.journal_effects WHERE id = r.effect)
WHERE state <> 'answered';
CREATE INDEX gateway_requests_unanswered ON {schema}.gateway_requests (fingerprint) WHERE state <> 'answered';
