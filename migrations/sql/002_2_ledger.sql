-- The memos and effects from within which an effect was called. A run that
-- replays one of those never reaches the call, and is not expected to.
ALTER TABLE {schema}.effects ADD COLUMN inside uuid[];

-- The calls that have been counted towards a pause, so that each counts once.
ALTER TABLE {schema}.pauses ADD COLUMN calls uuid[];

-- The tasks that have used an effect under another key, scope or hop than their
-- own. A row goes with its effect.
CREATE TABLE {schema}.effect_callers (
    task    uuid NOT NULL,
    effect  uuid NOT NULL REFERENCES {schema}.effects ON DELETE CASCADE,
    attempt integer, -- the effect's attempt when this task last wrote its intent; NULL if it only read the record
    PRIMARY KEY (task, effect)
);
CREATE INDEX effect_callers_by_effect ON {schema}.effect_callers (effect);

-- The same for memos. A row is purged once its task has ended.
CREATE TABLE {schema}.memo_callers (
    memo uuid NOT NULL,
    task uuid NOT NULL,
    at   timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (memo, task)
);
