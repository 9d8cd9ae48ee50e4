package devservers

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/url"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

const cleanupTimeout = time.Minute

// NewDatabase creates an empty database that nobody else uses. drop removes it,
// even while it has connections. Close removes it at the latest.
func (p *Postgres) NewDatabase(ctx context.Context) (url string, drop func(), err error) {
	return p.CopyDatabase(ctx, emptyTemplate)
}

const emptyTemplate = "template0"

// CopyDatabase is NewDatabase for a copy of the named database, to which nobody
// may be connected.
func (p *Postgres) CopyDatabase(ctx context.Context, template string) (url string, drop func(), err error) {
	create := func(ctx context.Context, template string) (string, func() error, error) {
		l, isLocal := p.backend.(*local)
		return createDatabase(ctx, p.url, template, isLocal && slices.Contains(memoryDirs(), filepath.Dir(l.dir)))
	}
	if b, ok := p.backend.(*borrowed); ok {
		create = b.createDatabase
	}
	url, remove, err := create(ctx, template)
	if err != nil {
		return "", nil, err
	}
	// A failure can wait for Close, which removes the whole server or tries again.
	return url, func() { _ = remove() }, nil
}

func createDatabase(ctx context.Context, server, template string, inMemory bool) (string, func() error, error) {
	u, err := url.Parse(server)
	if err != nil || (u.Scheme != "postgres" && u.Scheme != "postgresql") {
		// The parser's own error would show the password.
		return "", nil, errors.New("the URL must have the form postgres://user:password@host:port/database")
	}
	name := "semel_tmp_" + strings.ToLower(rand.Text())
	u.Path, u.RawPath = "/"+name, ""
	// A dbname parameter wins over the path, and would lead to the user's tables.
	var kept []string
	for parameter := range strings.SplitSeq(u.RawQuery, "&") {
		key, _, _ := strings.Cut(parameter, "=")
		if key, _ = url.QueryUnescape(key); key != "dbname" && key != "database" {
			kept = append(kept, parameter)
		}
	}
	u.RawQuery = strings.Join(kept, "&")
	if config, err := pgconn.ParseConfig(u.String()); err != nil {
		return "", nil, err
	} else if config.Database != name {
		return "", nil, errors.New("the URL must name its database in the path only")
	}

	conn, err := pgx.Connect(ctx, server)
	if err != nil {
		return "", nil, err
	}
	// Once sent, the statement runs to its end: a cancelled one might still
	// take effect, and nobody would drop the database.
	finish, cancel := context.WithTimeout(context.WithoutCancel(ctx), startTimeout)
	defer cancel()
	defer func() { _ = conn.Close(finish) }()
	create := "CREATE DATABASE " + name + " TEMPLATE " + pgx.Identifier{template}.Sanitize()
	// Copying the files is quicker where checkpoints cost nothing. Before 15 it is the only way.
	if inMemory && conn.PgConn().ParameterStatus("server_version") >= "15" {
		create += " STRATEGY file_copy"
	}
	if _, err := conn.Exec(finish, create); err != nil {
		return "", nil, fmt.Errorf("create a private database: %w", err)
	}
	drop := func() error {
		ctx, cancel := context.WithTimeout(context.Background(), cleanupTimeout)
		defer cancel()
		return execute(ctx, server, "DROP DATABASE IF EXISTS "+name+" WITH (FORCE)")
	}
	if ctx.Err() != nil {
		return "", nil, errors.Join(ctx.Err(), drop())
	}
	return u.String(), drop, nil
}

// connected calls use with a connection of its own.
func connected(ctx context.Context, url string, use func(*pgx.Conn) error) error {
	conn, err := pgx.Connect(ctx, url)
	if err != nil {
		return err
	}
	return errors.Join(use(conn), conn.Close(ctx))
}

// execute runs each statement in a transaction of its own.
func execute(ctx context.Context, url string, statements ...string) error {
	return connected(ctx, url, func(conn *pgx.Conn) error {
		for _, sql := range statements {
			if _, err := conn.Exec(ctx, sql); err != nil {
				return fmt.Errorf("%s: %w", sql, err)
			}
		}
		return nil
	})
}

// holds reports whether a query gives true. It has the shape that waitFor takes.
func holds(ctx context.Context, url, query string, args ...any) (answer bool, err error) {
	err = connected(ctx, url, func(conn *pgx.Conn) error {
		return conn.QueryRow(ctx, query, args...).Scan(&answer)
	})
	return answer && err == nil, err
}
