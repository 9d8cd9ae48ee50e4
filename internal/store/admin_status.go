package store

import (
	"context"
	"time"
)

// Tally is how many unfinished records share a state and a reason.
type Tally struct {
	// Kind is "task", "effect" or "message".
	Kind, Consumer, State, Reason string
	Count                         int64
	Oldest                        time.Time
	// NeedsPerson is set unless a worker is still seeing to all of them.
	NeedsPerson bool
}

// Waiting counts all that is unfinished. A message's age starts when its delay ends.
func (s *Store) Waiting(ctx context.Context) ([]Tally, error) {
	group := func(kind, from, age, stuck, condition string) string {
		return `SELECT '` + kind + `', consumer, shown_state, shown_reason, count(*), min(` + age + `), bool_or(` + stuck + `)
			FROM (` + from + `) v WHERE ` + condition + ` GROUP BY 2, 3, 4`
	}
	const noRetry = `NOT EXISTS (SELECT FROM {schema}.pending p WHERE p.key = v.key AND p.scope = v.scope
		AND p.due_at IS NOT NULL AND p.envelope IS NOT NULL AND NOT p.aside OFFSET 0)`
	return collect[Tally](ctx, s, group("task", Tasks.from, parkedSince, needsPerson, "true")+
		` UNION ALL `+group("effect", Effects.from, "created_at", `shown_state <> 'unknown' OR `+noRetry,
		`shown_reason <> '' AND id = ANY (ARRAY(`+openEffects+`))`)+
		` UNION ALL `+group("message", UnsentMessages.from, "not_before", "true", "true"))
}

// Unverified counts the kept messages that a stream may hold twice.
func (s *Store) Unverified(ctx context.Context) (n int64, err error) {
	err = s.pool.QueryRow(ctx, s.SQL(`SELECT count(*) FROM {schema}.outbox_sent WHERE unverified`)).Scan(&n)
	return n, err
}

// ConsumerRecord is a row of consumers.
type ConsumerRecord struct {
	Consumer
	SeenAt time.Time
}

// Consumers lists the inboxes by name.
func (s *Store) Consumers(ctx context.Context) ([]ConsumerRecord, error) {
	return collect[ConsumerRecord](ctx, s, `SELECT name, stream, durable, retention, seen_at FROM {schema}.consumers ORDER BY name`)
}

// PauseRecord is a row of pauses.
type PauseRecord struct {
	Name     string
	Unknowns int
	Until    time.Time
}

// Paused lists the effects that are paused.
func (s *Store) Paused(ctx context.Context) ([]PauseRecord, error) {
	return collect[PauseRecord](ctx, s, `SELECT name, unknowns, until FROM {schema}.pauses WHERE until IS NOT NULL ORDER BY name`)
}

// Minute is the counts of one minute.
type Minute struct {
	At                       time.Time
	Done, Duplicates, Parked int64
}

// Activity returns each of the last minutes, this one included, for a consumer
// or, if that is empty, for all.
func (s *Store) Activity(ctx context.Context, consumer string, minutes int) ([]Minute, error) {
	return collect[Minute](ctx, s, `SELECT minute, coalesce(sum(done), 0)::bigint, coalesce(sum(duplicates), 0)::bigint, coalesce(sum(parked), 0)::bigint
		FROM generate_series(date_trunc('minute', now()) - ($2::int - 1) * interval '1 min', now(), interval '1 min') AS m(minute)
		LEFT JOIN (SELECT * FROM {schema}.activity WHERE $1::text IN ('', consumer)) a USING (minute) GROUP BY 1 ORDER BY 1`, consumer, minutes)
}

// Durability is the server's settings that bear on whether a commit lasts.
type Durability struct {
	SynchronousCommit string
	// AsyncRoles have synchronous_commit off as a setting of their own.
	AsyncRoles            []string
	Fsync, FullPageWrites bool
	InRecovery            bool
	Standbys              int
	SynchronousStandbys   string
	Unlogged              []string
}

// Durability reads them as this session has them.
func (s *Store) Durability(ctx context.Context) (Durability, error) {
	rows, err := collect[Durability](ctx, s, `SELECT current_setting('synchronous_commit'),
		ARRAY(SELECT DISTINCT rolname::text FROM pg_catalog.pg_db_role_setting JOIN pg_catalog.pg_roles r ON r.oid = setrole, unnest(setconfig) AS setting
			WHERE setdatabase IN (0, (SELECT oid FROM pg_catalog.pg_database WHERE datname = current_database()))
				AND setting ~* '^synchronous_commit=(off|false|no|0)$' ORDER BY 1),
		current_setting('fsync')::boolean, current_setting('full_page_writes')::boolean, pg_is_in_recovery(),
		(SELECT count(*) FROM pg_catalog.pg_stat_replication), current_setting('synchronous_standby_names'),
		ARRAY(SELECT relname::text FROM pg_catalog.pg_class JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
			WHERE nspname = $1::text AND relkind = 'r' AND relpersistence = 'u' ORDER BY 1)`, s.schema)
	if err != nil {
		return Durability{}, err
	}
	return rows[0], nil
}

// Destination is a subject that the outbox sends to.
type Destination struct {
	Subject string
	Unsent  int64
	// AckedBy is the stream that took the latest of its recent messages, if any.
	AckedBy string
	// NoStream is set if a relay has found none for one of its messages.
	NoStream bool
}

// Destinations lists up to limit subjects of unsent and of recently sent
// messages, those with the most unsent first.
func (s *Store) Destinations(ctx context.Context, limit int) ([]Destination, error) {
	return collect[Destination](ctx, s, `SELECT subject, sum(unsent)::bigint,
			coalesce((array_agg(stream ORDER BY sent_at DESC) FILTER (WHERE unsent = 0))[1], ''), bool_or(no_stream) FROM (
			SELECT subject, 1 AS unsent, '' AS stream, NULL::timestamptz AS sent_at, coalesce(reason = 'no_stream', false) AS no_stream
			FROM `+unsentMessages+` o
			UNION ALL (SELECT subject, 0, stream, sent_at, false FROM {schema}.outbox_sent ORDER BY created_at DESC LIMIT 10000)) m
		GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT $1::int`, limit)
}
