package devservers

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"sync"
)

// The role and the database of every server that this package starts.
const (
	// The role is not named like the default schema, or the "$user" in the search
	// path would put the tables of every program into that schema.
	role     = "app"
	database = "semel"
)

// ErrUnsupported is returned for what a Postgres cannot do because of its
// source, such as crashing a server that was given by URL.
var ErrUnsupported = errors.New("not possible with this source of Postgres")

// PostgresOptions configures StartPostgres.
type PostgresOptions struct {
	// Source forces one source. Default: SEMEL_POSTGRES_SOURCE, else the
	// first that works.
	Source Source
	// URL names a running server to make a private database in. Default:
	// SEMEL_POSTGRES_URL. Port, Dir and Settings do not apply to it.
	URL string
	// Own passes over a server given by URL, for a caller that needs Crash,
	// Settings or a fixed Port.
	Own bool
	// Port is the loopback port. Default: a free one.
	Port int
	// Dir holds the data, is reused by the next start and is kept by Close.
	// Default: a temporary directory. Docker cannot use it and is passed over.
	Dir string
	// Quick is for tests. It puts the temporary directory in memory, where the machine
	// has room, so that they do not stall on a busy disk. With no Password, it also makes connecting cheap.
	Quick bool
	// Password is the role's, also in data that had another. It needs no quoting in SQL. Default: a
	// random one, since the role is a superuser and every local account can reach loopback.
	Password string
	// Settings are server parameters, such as "shared_buffers".
	Settings map[string]string
	// Progress, if set, is told of steps that take long, such as a download.
	Progress func(message string)
}

func (o PostgresOptions) password() string { return cmp.Or(o.Password, rand.Text()) }

// arguments gives the settings in the form that the postgres command takes.
func (o PostgresOptions) arguments(fixed map[string]string) []string {
	settings := map[string]string{"max_connections": "300", "fsync": "on", "synchronous_commit": "on"}
	maps.Copy(settings, o.Settings)
	maps.Copy(settings, fixed)
	var args []string
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		args = append(args, "-c", name+"="+settings[name])
	}
	return args
}

func (o PostgresOptions) progress(message string) {
	if o.Progress != nil {
		o.Progress(message)
	}
}

func serverURL(password string, port int) string {
	u := url.URL{
		Scheme:   "postgres",
		User:     url.UserPassword(role, password),
		Host:     address(port),
		Path:     database,
		RawQuery: "sslmode=disable",
	}
	return u.String()
}

// backend is what differs between the sources. start and crash do nothing if
// the server is already in that state.
type backend interface {
	url() string
	start(ctx context.Context) error
	crash() error
	close() error
}

// Postgres is a throwaway Postgres. It is safe for concurrent use.
type Postgres struct {
	source  Source
	url     string
	backend backend

	mu     sync.Mutex
	closed bool
}

func newPostgres(source Source, b backend) *Postgres {
	return &Postgres{source: source, url: b.url(), backend: b}
}

// URL is the connection string of a database that only the caller uses.
func (p *Postgres) URL() string { return p.url }

// Source tells where the server came from.
func (p *Postgres) Source() Source { return p.source }

// Crash stops the server at once, with no checkpoint, so that the next Start
// has to recover from the write-ahead log.
func (p *Postgres) Crash() error {
	return p.whileOpen("crash", p.backend.crash)
}

// Start starts a crashed server again, on the same port and data, and waits
// until it accepts connections.
func (p *Postgres) Start(ctx context.Context) error {
	return p.whileOpen("start", func() error {
		return untilPortIsFree(func() error { return p.backend.start(ctx) })
	})
}

// Close stops the server and removes what was made for it, except for
// PostgresOptions.Dir. Further calls do nothing.
func (p *Postgres) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return nil
	}
	p.closed = true
	if err := p.backend.close(); err != nil {
		return fmt.Errorf("close Postgres: %w", err)
	}
	return nil
}

func (p *Postgres) whileOpen(verb string, do func() error) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return fmt.Errorf("%s Postgres: it is closed", verb)
	}
	if err := do(); err != nil {
		return fmt.Errorf("%s Postgres: %w", verb, err)
	}
	return nil
}
