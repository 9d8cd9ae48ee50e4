-- The subjects for which each consumer has had a handler. They tell which consumers
-- a signal or a cancel must still wait for. dropped_at is when a worker started without it.
CREATE TABLE {schema}.task_routes (
    consumer   text NOT NULL,
    subject    text NOT NULL,
    pattern    text NOT NULL, -- the subject as a regular expression
    dropped_at timestamptz,
    PRIMARY KEY (consumer, subject)
);

-- The subject of a task's message, those of its handoffs, and that of a child's message.
-- Earlier versions did not record them.
ALTER TABLE {schema}.task_keys ADD subject text, ADD handed_subjects text[];
ALTER TABLE {schema}.journal_answers ADD subject text,
    ADD needs_result boolean NOT NULL DEFAULT false; -- the parent cannot do with an ending that has none
