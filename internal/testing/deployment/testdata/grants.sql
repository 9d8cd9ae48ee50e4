-- All that a worker and its relay need in Semel's schema. The owner migrates.
GRANT USAGE ON SCHEMA semel TO semel_worker;
GRANT EXECUTE ON FUNCTION semel.fail, semel.unbundle TO semel_worker;
GRANT SELECT ON semel.migrations, semel.outbox_bundled TO semel_worker;
GRANT SELECT, INSERT, UPDATE ON semel.consumers TO semel_worker;
-- The purge locks the rows that it deletes, which takes UPDATE even on the
-- tables that are only appended to.
GRANT SELECT, INSERT, UPDATE, DELETE
    ON semel.keys, semel.pending, semel.attempts, semel.outbox, semel.outbox_bundles, semel.outbox_sent,
       semel.effects, semel.pauses, semel.memos, semel.activity, semel.purge_failures,
       semel.queues, semel.queue_intake, semel.queue_entries, semel.queue_tracks,
       semel.copies, semel.tool_requests, semel.effect_callers, semel.memo_callers, semel.limits, semel.permits
    TO semel_worker;
GRANT SELECT, INSERT, UPDATE, DELETE ON semel.waits, semel.answers, semel.wakeups, semel.receipts, semel.roster TO semel_worker;
GRANT SELECT, INSERT, UPDATE, DELETE ON semel.beats, semel.losses, semel.old_roots TO semel_worker;
