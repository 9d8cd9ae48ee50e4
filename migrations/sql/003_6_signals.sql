-- A signal's name has a row for each time that it is given, numbered by round. The row
-- of round 0 has the id that the name gives, and is the lock of them all. A child's round
-- counts the earlier tasks under its parent's key whose children were still known.
-- sent_id is the id that a sender gave. Once a wait has taken or closed a row, marks
-- describes the message of its task, and takers lists the tasks that have had it.
-- A mailbox is rows of the kind 'mailbox', one round each. Its round 0 is only the lock, and
-- a message that its wait could not decode has the state 'refused'.
-- A signal's final timeout is read from its waits, so closes_at goes.
ALTER TABLE {schema}.journal_answers DROP closes_at,
    ADD round integer NOT NULL DEFAULT 0,
    ADD sent_id text NOT NULL DEFAULT '',
    ADD marks bytea[] NOT NULL DEFAULT '{}',
    ADD takers uuid[] NOT NULL DEFAULT '{}';

-- A stored signal belongs to every task that has taken it or waits for it.
WITH had AS (
    SELECT a.id, w.task,
        sha256(convert_to(k.hop || ' ' || p.subject || ' ', 'UTF8') || coalesce(p.payload, '')) AS by_bytes,
        sha256(convert_to(k.hop, 'UTF8') || k.fingerprint) AS by_fingerprint
    FROM {schema}.journal_answers a
    JOIN {schema}.journal_waits w ON w.key = a.key AND a.id = ANY (w.answers)
    LEFT JOIN {schema}.task_keys k ON k.id = w.task
    LEFT JOIN {schema}.task_pending p ON p.id = w.task
    WHERE a.kind = 'signal' AND (a.taken OR a.state = 'closed')
        AND (w.winner IS NULL OR w.winner = 'signal ' || a.name OR a.state = 'closed'))
UPDATE {schema}.journal_answers a SET takers = owners.takers, marks = owners.marks
FROM (SELECT id, array_agg(DISTINCT task) AS takers,
        array_remove(array_agg(DISTINCT by_bytes) || array_agg(DISTINCT by_fingerprint), NULL) AS marks
    FROM had GROUP BY id) owners
WHERE a.id = owners.id;

-- Waits are purged with their task's key, so that a later task under it starts with none.
DELETE FROM {schema}.journal_waits w WHERE NOT EXISTS (SELECT FROM {schema}.task_keys WHERE id = w.task);
DROP INDEX {schema}.waits_by_age;

-- One child that a wait for children was last seen to lack. While that is open, the others need not be read.
ALTER TABLE {schema}.journal_waits ADD lacks uuid;
