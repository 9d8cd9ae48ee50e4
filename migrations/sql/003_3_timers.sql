-- A parked task is due at the first deadline of its waits, whatever its state.
UPDATE {schema}.task_pending p
SET due_at = least(due_at, (SELECT min(deadline) FROM {schema}.journal_waits WHERE id = ANY (p.waits)))
WHERE waits IS NOT NULL AND state <> 'running';

DELETE FROM {schema}.journal_wakeups WHERE timer;
ALTER TABLE {schema}.journal_wakeups DROP timer;

-- A child answers its parent as it ends, or when its message turns out to be a duplicate.
-- These are the children that have ended without doing so. The range is the ids of one key.
WITH ended AS (
    SELECT a.id, e.*
    FROM {schema}.journal_answers a,
        LATERAL encode(substr(sha256(decode('0000000f', 'hex') || 'semel/prefix/v1'::bytea ||
            int4send(octet_length(a.child)) || convert_to(a.child, 'UTF8')), 1, 5), 'hex') AS prefix,
        LATERAL (
            SELECT CASE outcome WHEN 'done' THEN 'given' ELSE outcome END AS state, result AS value, '' AS error
            FROM (SELECT * FROM {schema}.task_keys WHERE id BETWEEN rpad(prefix, 32, '0')::uuid AND rpad(prefix, 32, 'f')::uuid OFFSET 0) k
            WHERE key = a.child AND scope = a.scope AND hop = '' AND finished_at IS NOT NULL
            UNION ALL SELECT 'dead', NULL, error FROM {schema}.task_pending
            WHERE key = a.child AND scope = a.scope AND hop = '' AND state = 'dead'
            LIMIT 1) e
    WHERE a.kind = 'child' AND a.state = 'open'),
settled AS (
    UPDATE {schema}.journal_answers a SET state = ended.state, value = ended.value, error = ended.error, settled_at = clock_timestamp()
    FROM ended WHERE a.id = ended.id RETURNING waiters)
INSERT INTO {schema}.journal_wakeups (task, consumer)
SELECT DISTINCT task, consumer FROM {schema}.journal_waits WHERE id IN (SELECT unnest(waiters) FROM settled);
