package pg

import (
	"context"
	"regexp"
	"sync"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// Statement is one of the user's, with its arguments.
type Statement struct {
	SQL  string
	Args []any
}

// Pipeline is transactions that travel in one round trip, and commit one after another.
// Postgres skips all that follows an error, so none commits unless those before it have.
//
// Each has its own BEGIN and COMMIT. Implicit transactions, with a sync point after each, would
// go on after an error. But in those a procedure may commit half of the work, and a task could
// overtake one that has failed.
type Pipeline struct {
	db *DB
	// held has the connection.
	held      *Tx
	batch     pgx.Batch
	committed int
}

// OpenPipeline takes a connection, until End.
func (db *DB) OpenPipeline(ctx context.Context) (*Pipeline, error) {
	conn, err := db.acquire(ctx)
	if err != nil {
		db.closeIdleAfterSilence(ctx, err)
		return nil, err
	}
	return &Pipeline{db: db, held: &Tx{conns: db.conns, conn: conn}}, nil
}

// Add adds a transaction. opening starts with BEGIN, and Check must have passed the statements.
func (p *Pipeline) Add(opening *Batch, statements []Statement, closing *Batch) {
	conn := p.held.conn.Conn()
	p.batch.QueuedQueries = append(p.batch.QueuedQueries, opening.forConn(conn).QueuedQueries...)
	for _, s := range statements {
		p.batch.Queue(s.SQL, s.Args...)
	}
	closing.unpin()
	p.batch.QueuedQueries = append(p.batch.QueuedQueries, closing.forConn(conn).QueuedQueries...)
	p.batch.Queue(`COMMIT`).Exec(func(tag pgconn.CommandTag) error {
		err := checkCommit(tag)
		if err == nil {
			p.committed++
		}
		return err
	})
}

// Send makes the round trip, and says how many of the transactions are known to have committed.
// If the error is one of [NotCommitted], no other has.
func (p *Pipeline) Send(ctx context.Context) (committed int, err error) {
	err = p.held.conn.SendBatch(ctx, &p.batch).Close()
	if err != nil {
		p.db.closeReadOnly(err)
		p.db.closeIdleAfterSilence(ctx, err)
	}
	return p.committed, err
}

// Lost reports whether the connection is gone.
func (p *Pipeline) Lost() bool { return p.held.Status() == 0 }

// End rolls back a transaction that has failed, and returns the connection.
func (p *Pipeline) End(ctx context.Context) { p.held.End(ctx) }

// staysInside matches statements that cannot end a transaction. It gives up at a comment that
// might be nested. Postgres refuses to describe a text with a second statement.
var staysInside = regexp.MustCompile(`(?i)^(\s|--[^\r\n]*[\r\n]|/\*[^*/]*\*/)*(insert|update|delete|merge|with|select|call)\b`)

// Check reports whether statements are fit for a pipeline: they are valid, they cannot end their
// transaction, and their arguments can be encoded. pgx would find that out when it has buffered the
// transactions before them, which it then sends and hangs up on.
func (p *Pipeline) Check(ctx context.Context, known *Descriptions, statements []Statement) bool {
	for _, s := range statements {
		if !p.check(ctx, known, s) {
			return false
		}
	}
	return true
}

func (p *Pipeline) check(ctx context.Context, known *Descriptions, s Statement) bool {
	conn := p.held.conn.Conn()
	var err error
	if len(s.Args) > 0 {
		if rewriter, ok := s.Args[0].(pgx.QueryRewriter); ok {
			s.SQL, s.Args, err = rewriter.RewriteQuery(ctx, conn, s.SQL, s.Args[1:])
		}
	}
	description := known.get(s.SQL)
	if err != nil || description == nil && !staysInside.MatchString(s.SQL) {
		return false
	}
	if description == nil {
		description, err = conn.PgConn().Prepare(ctx, "", s.SQL, nil)
		if err != nil {
			p.db.closeIdleAfterSilence(ctx, err)
			return false
		}
		known.put(description)
	}
	fits := len(description.ParamOIDs) == len(s.Args)
	if usesText(conn) { // Then pgx goes by the Go types alone.
		description = nil
	}
	if fits && new(pgx.ExtendedQueryBuilder).Build(conn.TypeMap(), description, s.Args) == nil {
		return true
	}
	known.Forget() // A table may have changed.
	return false
}

// Descriptions keeps the types of statements' parameters. The zero value is ready for use.
type Descriptions struct {
	mu    sync.Mutex
	bySQL map[string]*pgconn.StatementDescription
}

func (d *Descriptions) get(sql string) *pgconn.StatementDescription {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.bySQL[sql]
}

func (d *Descriptions) put(description *pgconn.StatementDescription) {
	const most = 512
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.bySQL == nil || len(d.bySQL) == most {
		d.bySQL = map[string]*pgconn.StatementDescription{}
	}
	d.bySQL[description.SQL] = description
}

// Forget is for when the descriptions may be outdated.
func (d *Descriptions) Forget() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.bySQL = nil
}
