package pg

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
)

// The SQLSTATEs of Semel's own guards.
const (
	CodeLeaseLost    = "SM001"
	CodeTxEnded      = "SM002"
	CodeUnsettled    = "SM003"
	CodeLogClosed    = "SM010"
	CodeOtherVersion = "SM009"
)

// Code is the SQLSTATE in err, or empty.
func Code(err error) string {
	if coded, ok := errors.AsType[serverError](err); ok {
		return coded.SQLState()
	}
	return ""
}

// LockTimeout reports whether a statement gave up waiting for a lock.
func LockTimeout(err error) bool { return Code(err) == "55P03" }

// Collision reports a deadlock, a serialisation failure, a log that was taken over, or a prepared
// statement that a change to a table has outdated. The transaction was rolled back for
// another's sake, and can run again as it is.
func Collision(err error) bool {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	return ok && (pgErr.Code == "40001" || pgErr.Code == "40P01" || pgErr.Code == CodeLogClosed || pgErr.Routine == "RevalidateCachedQuery")
}

// outages is the SQLSTATEs, or their classes, that say nothing about the statement
// which met them. All the others do, such as a statement's timeout (57014) and
// its limit on temporary files (53400).
var outages = [...]string{
	"08",                               // The connection, or a pooler.
	"53000", "53100", "53200", "53300", // The server is out of disk, memory or connections.
	"57P",            // It is stopping or starting, or has ended the session.
	"58000", "58030", // Its operating system has failed it.
	"25006",          // It is read-only.
	"40003",          // It does not know whether the statement completed.
	"26000", "42P05", // A pooler has mixed up prepared statements.
}

// Outage reports whether err says that Postgres is away or cannot take writes,
// and not that a statement was wrong.
func Outage(err error) bool {
	if _, ok := errors.AsType[*pgconn.ConnectError](err); ok || errors.Is(err, pgconn.ErrConnClosed) {
		return true
	}
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	return ok && !statementsFault(pgErr) && slices.ContainsFunc(outages[:], func(prefix string) bool { return strings.HasPrefix(pgErr.Code, prefix) })
}

// statementsFault picks out the errors that have an outage's code, and that one statement has
// brought on itself. A pooler's own errors name no routine.
func statementsFault(err *pgconn.PgError) bool {
	switch {
	case strings.HasPrefix(err.Code, "08"): // It lacks an argument, or a foreign server is away. The session goes on.
		return err.Routine != "" && err.SeverityUnlocalized == "ERROR"
	case err.Code == "26000", err.Code == "42P05": // A PREPARE or an EXECUTE, and not a statement that pgx has prepared.
		return !strings.Contains(err.Message, `stmtcache_`) && !strings.HasSuffix(err.Routine, "_message")
	}
	return false
}

// TookTooLong reports that Postgres ended the session because its transaction
// was idle, or open, for too long. It goes by the text, which is all that is left
// of an error that a handler has formatted with %v.
func TookTooLong(err error) bool {
	const idleInTransaction, transactionTimeout = "(SQLSTATE 25P03)", "(SQLSTATE 25P04)"
	return strings.Contains(err.Error(), idleInTransaction) || strings.Contains(err.Error(), transactionTimeout)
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
	const undefinedSchema, undefinedFunction = "3F000", "42883"
	switch code := Code(err); {
	case code == "26000", code == "42P05":
		return fmt.Errorf("%w; behind PgBouncer, add default_query_exec_mode=exec to the URL, or set its max_prepared_statements (1.21 or later)", err)
	case code == CodeOtherVersion:
		return fmt.Errorf("%w: %w", ErrUnusable, err)
	case code == undefinedSchema, code == undefinedFunction && strings.Contains(err.Error(), versionGuard):
		return fmt.Errorf("%w: %w; call migrations.Up or run `semel migrate`", ErrUnusable, err)
	}
	return err
}

// ErrUnusable marks a database that Semel cannot run on as it is.
var ErrUnusable = errors.New("unusable database")

// serverError is an error of Postgres, from pgx or from the driver of a caller's *sql.Tx.
type serverError interface {
	error
	SQLState() string
}
