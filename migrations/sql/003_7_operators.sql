-- When a message got the reason that it is stuck for. It is NULL for one that was stuck before this version.
ALTER TABLE {schema}.relay_outbox ADD stuck_at timestamptz;

-- What an operator's tools need of an effect's declaration: its Settle, and the shape of its
-- output. A caller notes them when it finds the outcome unknown, so most records have neither.
ALTER TABLE {schema}.journal_effects ADD settle interval, ADD shape bytea;

-- The calls of cancelled tasks that have no Undo, until a person has acknowledged them.
CREATE TABLE {schema}.journal_standing (effect uuid PRIMARY KEY);

-- Who sent a signal, a message or a cancel. Earlier versions did not record it.
ALTER TABLE {schema}.task_receipts ADD sender text NOT NULL DEFAULT '';

-- parent is the key that sent a message. consumers had the key when an action was sent to all of them.
ALTER TABLE {schema}.admin_audit ADD parent text, ADD consumers text[];
UPDATE {schema}.admin_audit SET parent = substring(detail FROM '; sent by "([^"\\]+)"') WHERE action IN ('retry', 'drop', 'republish');
CREATE INDEX audit_by_parent ON {schema}.admin_audit (parent) WHERE parent IS NOT NULL;

ALTER TABLE {schema}.task_activity ADD given_up bigint NOT NULL DEFAULT 0;
