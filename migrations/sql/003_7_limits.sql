-- The tasks that wait for one limit stand in its line, oldest first. line has the limit's
-- name and scope. It counts only while the task's reason is 'limited'.
ALTER TABLE {schema}.task_pending ADD line text[], ADD in_line_since timestamptz;
CREATE INDEX pending_by_line ON {schema}.task_pending (line, consumer, stored_at, id) WHERE line IS NOT NULL AND reason = 'limited';

-- A limit's numbers, as its latest caller had them, for whoever moves its line.
ALTER TABLE {schema}.journal_limits
    ADD spacing    interval NOT NULL DEFAULT '0',
    ADD burst_time interval NOT NULL DEFAULT '0',
    ADD at_once    integer NOT NULL DEFAULT 0;
