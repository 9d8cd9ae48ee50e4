package store

import (
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
)

// The SQLSTATEs of Semel's own guards.
const (
	CodeLeaseLost = "SM001"
	CodeTxEnded   = "SM002"
	CodeUnsettled = "SM003"
)

// Code is the SQLSTATE in err, or empty.
func Code(err error) string {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		return pgErr.Code
	}
	return ""
}

// LockTimeout reports whether a statement gave up waiting for a lock.
func LockTimeout(err error) bool { return Code(err) == "55P03" }

// Collision reports a deadlock or a serialisation failure. The transaction was
// rolled back for another's sake, and can run again as it is.
func Collision(err error) bool {
	code := Code(err)
	return code == "40001" || code == "40P01"
}

// Outage reports whether err says that Postgres is away or cannot take writes,
// or that a pooler has mixed up prepared statements, and not that a statement was wrong.
func Outage(err error) bool {
	if _, ok := errors.AsType[*pgconn.ConnectError](err); ok || errors.Is(err, pgconn.ErrConnClosed) {
		return true
	}
	code := Code(err)
	for _, prefix := range [...]string{"08", "53", "57P", "58", "25006", "26000", "42P05"} {
		if strings.HasPrefix(code, prefix) {
			return true
		}
	}
	return false
}

// BadText reports that Postgres refused a NUL or invalid bytes in a string.
func BadText(err error) bool {
	code := Code(err)
	return code == "22021" || code == "22P05"
}

// Misconfigured reports a wrong password, database, privilege or schema, which
// no waiting will mend.
func Misconfigured(err error) bool {
	code := Code(err)
	return errors.Is(err, ErrUnusable) || strings.HasPrefix(code, "28") || code == "3D000" || code == "42501"
}

// NotCommitted reports whether err proves that a transaction did not commit: it
// never reached a server, or the server refused a statement of it.
func NotCommitted(err error) bool {
	_, neverConnected := errors.AsType[*pgconn.ConnectError](err)
	return neverConnected || Code(err) != "" && !Outage(err)
}

// explain adds the remedy to an error that does not suggest it.
func explain(err error) error {
	if code := Code(err); code == "26000" || code == "42P05" {
		return fmt.Errorf("%w; behind PgBouncer, add default_query_exec_mode=exec to the URL, or set its max_prepared_statements (1.21 or later)", err)
	}
	return err
}
