-- All that a worker and its relay need in Semel's schema. The owner migrates.
GRANT USAGE ON SCHEMA semel TO semel_worker;
GRANT EXECUTE ON FUNCTION semel.fail, semel.require_version TO semel_worker;
GRANT SELECT ON semel.migrations, semel.relay_logged, semel.relay_unsent, semel.relay_sent TO semel_worker;
GRANT SELECT, INSERT, UPDATE ON semel.task_consumers, semel.task_pauses TO semel_worker;
GRANT SELECT, INSERT, UPDATE, DELETE ON semel.schedules, semel.schedule_consumers, semel.schedule_clock TO semel_worker;
-- The purge locks the rows that it deletes, which takes UPDATE even on the
-- tables that are only appended to.
GRANT SELECT, INSERT, UPDATE, DELETE
    ON semel.task_keys, semel.task_pending, semel.task_attempts, semel.task_activity, semel.task_receipts, semel.task_roster,
       semel.journal_effects, semel.journal_effect_callers, semel.journal_breakers, semel.journal_limits, semel.journal_permits,
       semel.journal_memos, semel.journal_memo_callers, semel.journal_failures, semel.journal_standing,
       semel.journal_waits, semel.journal_answers, semel.journal_wakeups,
       semel.queued_consumers, semel.queued_intake, semel.queued_vacancies,
       semel.relay_outbox, semel.relay_outbox_sent, semel.relay_log, semel.relay_logs, semel.relay_marks, semel.relay_keeps,
       semel.recovery_beats, semel.recovery_losses, semel.recovery_old_roots,
       semel.upkeep_copies, semel.upkeep_failures, semel.gateway_calls, semel.gateway_requests
    TO semel_worker;
GRANT SELECT, INSERT, UPDATE, DELETE ON semel.task_routes TO semel_worker;
GRANT SELECT, INSERT, UPDATE, DELETE ON semel.progress_logs, semel.progress_events, semel.progress_steps TO semel_worker;
