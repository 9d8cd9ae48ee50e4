package pg

import (
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
)

// In pgx's exec and simple modes values travel as text, whose form depends on the
// session's settings, and pgx knows only Postgres's defaults. So Semel's statements
// run under those, and the session's own are back before any other statement runs.
const (
	pinFormats = `SELECT CASE WHEN set_config('semel.formats', concat_ws('/', current_setting('DateStyle'), current_setting('IntervalStyle'),
			current_setting('bytea_output'), current_setting('array_nulls')), true) <> '' THEN concat(
		set_config('DateStyle', 'ISO', true), set_config('IntervalStyle', 'postgres', true),
		set_config('bytea_output', 'hex', true), set_config('array_nulls', 'on', true)) END`
	unpinFormats = `SELECT set_config('DateStyle', saved[1], true), set_config('IntervalStyle', saved[2], true),
			set_config('bytea_output', saved[3], true), set_config('array_nulls', saved[4], true)
		FROM string_to_array(current_setting('semel.formats'), '/') AS saved`
)

// noTimeouts is for a transaction of Semel's own, which its context bounds. A
// role's timeouts are sized for the application's queries.
const noTimeouts = `set_config('statement_timeout', '0', true), set_config('lock_timeout', '0', true)`

// forConn returns the batch as it must be sent on a connection.
func (b *Batch) forConn(conn *pgx.Conn) *pgx.Batch {
	if !usesText(conn) {
		return &b.Pgx
	}
	wrapped := b.Pgx
	wrapped.QueuedQueries = nil
	pinned := false
	for _, q := range b.Pgx.QueuedQueries {
		carriesValues := !controlsTransaction(q.SQL) && (len(q.Arguments) > 0 || q.Fn != nil)
		if carriesValues && !pinned {
			wrapped.Queue(pinFormats)
			pinned = true
		}
		if controlsTransaction(q.SQL) && pinned {
			wrapped.Queue(unpinFormats)
			pinned = false
		}
		wrapped.QueuedQueries = append(wrapped.QueuedQueries, q)
	}
	if pinned {
		wrapped.Queue(unpinFormats)
	}
	return &wrapped
}

func controlsTransaction(statement string) bool {
	verb, _, _ := strings.Cut(statement, " ")
	return slices.Contains([]string{"BEGIN", "COMMIT", "ROLLBACK", "SAVEPOINT", "RELEASE"}, strings.ToUpper(verb))
}

// usesText keeps its answer with the connection, since Config makes a deep copy.
func usesText(conn *pgx.Conn) bool {
	const key = "semel.uses_text"
	if conn == nil { // A user's own implementation of pgx.Tx may have none.
		return false
	}
	data := conn.PgConn().CustomData()
	text, known := data[key].(bool)
	if !known {
		mode := conn.Config().DefaultQueryExecMode
		text = mode == pgx.QueryExecModeExec || mode == pgx.QueryExecModeSimpleProtocol
		data[key] = text
	}
	return text
}
