package schema

// TaskState shows a lease that has lapsed as the due row that it is.
const TaskState = `CASE WHEN state = 'running' AND due_at <= now() THEN 'retrying' ELSE state END`

// Afresh makes a task retry as if it had not yet been tried.
const Afresh = `state = 'retrying', token = NULL, attempts = 0, stalls = 0, crashes = 0, updated_at = clock_timestamp()`

// StoredCancel is true for a row of keys that stands for a cancel whose task has not come.
const StoredCancel = `(cancelled IS NOT NULL AND outcome IS NOT NULL AND finished_at IS NULL)`

// NeedsPerson is true for a row of pending that no worker will take up.
const NeedsPerson = `(due_at IS NULL AND state <> 'waiting')`

// ParkedSince is when the age of the row v of pending starts. The time that a
// retrying task spent in a wait is left out, or each that wakes after three days
// would look stuck for three days.
const ParkedSince = `CASE WHEN v.state <> 'retrying' THEN v.created_at
	WHEN v.reason IN ('woken', 'abandoning', 'discarding') THEN v.updated_at
	ELSE greatest(v.created_at, (SELECT max(w.ended_at) FROM {schema}.journal_waits w WHERE w.key = v.key AND w.task = v.id)) END`

// HasArrived is false of a row in keys that only a cancel has stored.
const HasArrived = `(outcome IS NULL OR finished_at IS NOT NULL)`
