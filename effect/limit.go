package effect

// Limit bounds the calls of the memos and effects that name it, over all the
// processes that share the schema. The zero value is no limit.
//
// A call waits for its turn before its intent is recorded and before its Timeout
// starts. It waits in place for up to two seconds, in at most a quarter of a worker's
// lanes. Otherwise it fails with [ErrLimited], and its task is parked with no attempt
// spent. Parked tasks get their turns oldest first. Replays, lookups and undos take no turn.
//
// When a limited call returns [semel.RetryAfter], no process starts another under
// that limit until the time has passed, or an hour if that is sooner.
type Limit struct {
	// Name identifies the limit. Give all uses of one name the same numbers.
	Name string
	// PerSecond is the most calls that start in a second. It may be a fraction, down
	// to one call a day. 0 sets no rate.
	PerSecond float64
	// Burst is how many calls may start together after a quiet time. One second can so see
	// up to Burst-1 more calls than PerSecond. The default is 1.
	Burst int
	// AtOnce is the most calls that run at the same time; 0 sets no such bound. The
	// calls of a dead process count until its lease has run out. A call that is
	// made from within another under the same limit shares that one's place.
	AtOnce int
	// PerScope gives each scope a limit of its own.
	PerScope bool
}
