package schema

// Parts of statements that several features need, about a row of task_pending.
const (
	// TaskState shows a lease that has lapsed as the due row that it is.
	TaskState = `CASE WHEN state = 'running' AND due_at <= now() THEN 'retrying' ELSE state END`
	// GoesOn is true of a task that is running, or will at a set time. One in any other
	// state has a due_at only for the deadline of a wait.
	GoesOn = `(state IN ('running', 'retrying'))`
	// NeedsPerson is true of a task that no worker will finish by itself.
	NeedsPerson = `(state IN ('held', 'dead', 'conflict'))`
	// Afresh makes a task retry as if it had not yet been tried.
	Afresh = `state = 'retrying', token = NULL, attempts = 0, stalls = 0, crashes = 0, updated_at = clock_timestamp()`
)

// ParkedSince is when the age of the row v of pending starts. The time that a
// retrying task spent in a wait is left out, or each that wakes after three days
// would look stuck for three days.
const ParkedSince = `CASE WHEN v.state <> 'retrying' THEN v.created_at
	WHEN v.reason IN ('woken', 'abandoning', 'discarding') THEN v.updated_at
	ELSE greatest(v.created_at, (SELECT max(w.ended_at) FROM {schema}.journal_waits w WHERE w.key = v.key AND w.task = v.id)) END`

// HasArrived is true of a row of task_keys, unless it only holds a cancel for a task that has not come.
const HasArrived = `(outcome IS NULL OR finished_at IS NOT NULL)`

// LeaveVacancies has a worker find the heads of the tracks of some rows of task_pending. Every
// statement that ends or parks a task must come with it, or the tasks behind that one stay blocked.
func LeaveVacancies(rows string) string {
	return `INSERT INTO {schema}.queued_vacancies (consumer, track, position)
		SELECT consumer, track, position FROM ` + rows + ` ended WHERE track IS NOT NULL AND NOT behind`
}

// AnyOldRoot is true if one of the roots with the scopes in $1 and the keys in $2 is older than a loss of commits.
const AnyOldRoot = `EXISTS (SELECT FROM unnest($1::text[], $2::text[]) r(scope, key),
	LATERAL (SELECT FROM {schema}.recovery_old_roots WHERE scope = r.scope AND key = r.key OFFSET 0) o)`
