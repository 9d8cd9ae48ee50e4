-- What an operator has paused. A paused task is due like any other, and is not taken.
CREATE TABLE {schema}.task_pauses (
    kind       text NOT NULL, -- consumer, scope, subject or effect
    applies_to text NOT NULL, -- a consumer; for an effect it may be empty, which means all
    name       text NOT NULL, -- of the scope, subject or effect
    pattern    text NOT NULL, -- a subject as a regular expression
    actor      text NOT NULL,
    note       text NOT NULL,
    since      timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (kind, applies_to, name)
);

-- The effect at whose pause a task has stopped. It counts only while the reason is 'effect_paused'.
ALTER TABLE {schema}.task_pending ADD paused_effect text;
