package devservers

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/semel/semel/internal/dev/process"
)

// local is a server run from binaries on this machine, as a child process.
type local struct {
	bin      string
	opts     PostgresOptions
	dir      string // holds data/ and the log
	account  account
	password string
	port     int
	release  func() // dismisses the reaper

	server *process.Process // nil before the first start
}

func startLocal(ctx context.Context, bin string, opts PostgresOptions) (backend, error) {
	l, err := newLocal(bin, opts, opts.password())
	if err != nil {
		return nil, err
	}
	if _, err := os.Stat(l.data()); err == nil {
		// Before the server listens, so that the last password never opens it.
		if err := l.executeAlone(ctx, "ALTER ROLE "+role+" PASSWORD '"+l.password+"'"); err != nil {
			return nil, errors.Join(err, l.close())
		}
	}
	if err := l.open(ctx, l.initialise); err != nil {
		return nil, err
	}
	return l, nil
}

func newLocal(bin string, opts PostgresOptions, password string) (*local, error) {
	l := &local{bin: bin, opts: opts, password: password}
	var err error
	if l.account, err = serverAccount(); err != nil {
		return nil, err
	}
	if opts.Dir == "" {
		l.dir, err = l.account.tempDir("semel-postgres-", opts.Quick)
	} else {
		l.dir, err = l.account.keptDir(opts.Dir)
	}
	if err != nil {
		return nil, err
	}
	l.release = startReaper(l.dir, opts.Dir == "")
	return l, nil
}

// open has fill make the data directory, and starts the server. On failure it
// closes l.
func (l *local) open(ctx context.Context, fill func(context.Context) error) error {
	err := onPort(l.opts.Port, func(port int) error {
		l.port = port
		if _, err := os.Stat(l.data()); errors.Is(err, fs.ErrNotExist) {
			if err := fill(ctx); err != nil {
				return errors.Join(err, os.RemoveAll(l.data()))
			}
		}
		return l.start(ctx)
	})
	if err != nil {
		return errors.Join(err, l.close())
	}
	return nil
}

func (l *local) data() string { return filepath.Join(l.dir, "data") }
func (l *local) log() string  { return filepath.Join(l.dir, "postgres.log") }
func (l *local) url() string  { return serverURL(l.password, l.port) }

func (l *local) initialise(ctx context.Context) error {
	passwordFile := filepath.Join(l.dir, "password")
	defer func() { _ = os.Remove(passwordFile) }()
	if err := os.WriteFile(passwordFile, []byte(l.password), 0o600); err != nil {
		return err
	}
	if err := l.account.own(passwordFile); err != nil {
		return err
	}
	auth := "scram-sha-256"
	if l.opts.Quick && l.opts.Password == "" {
		auth = "md5" // SCRAM's rounds, paid at every connection, add nothing to a random password.
	}
	initdb := l.command("initdb", "-D", l.data(), "-U", role, "--pwfile", passwordFile,
		"--auth", auth, "--encoding", "UTF8", "--no-locale")
	if l.opts.Dir == "" {
		// Temporary data need not outlive the machine. The server still syncs.
		initdb.Args = append(initdb.Args, "--no-sync")
	}
	if _, err := process.Run(ctx, initdb); err != nil {
		return err
	}
	// Before the server starts, so that a data directory never lacks it.
	return l.executeAlone(ctx, "CREATE DATABASE "+database)
}

// executeAlone runs a statement on the data while no server does.
func (l *local) executeAlone(ctx context.Context, sql string) error {
	single := l.command("postgres", "--single", "-D", l.data(), "-c", "exit_on_error=on", "-c", "password_encryption=scram-sha-256", "postgres")
	if l.opts.Dir == "" {
		single.Args = slices.Insert(single.Args, 1, "-F")
	}
	single.Stdin = strings.NewReader(sql + "\n")
	_, err := process.Run(ctx, single)
	return err
}

func (l *local) command(name string, args ...string) process.Options {
	return process.Options{
		Path: filepath.Join(l.bin, name), Args: args, Dir: l.dir, User: l.account.user, Orphaned: syscall.SIGQUIT,
		// The user's PGDATA, PGPORT and the like are meant for another server. With
		// LC_ALL the log is in English, and the server starts on macOS.
		Hide: "PG", Env: []string{"LC_ALL=C"},
	}
}

func (l *local) running() bool { return l.server != nil && !l.server.Exited() }

func (l *local) start(ctx context.Context) error {
	if !l.running() {
		log, err := os.Create(l.log())
		if err != nil {
			return err
		}
		defer func() { _ = log.Close() }()
		cmd := l.command("postgres", append([]string{"-D", l.data()}, l.opts.arguments(map[string]string{
			"listen_addresses": loopback, "port": strconv.Itoa(l.port), "unix_socket_directories": "",
		})...)...)
		cmd.Log = log
		if l.server, err = process.Start(cmd); err != nil {
			return err
		}
	}
	return waitFor(ctx, "Postgres to accept connections", func(ctx context.Context) (bool, error) {
		if !l.running() {
			return true, l.exitReason()
		}
		if !l.ready() {
			return false, nil
		}
		return holds(ctx, l.url(), "SELECT true")
	})
}

// ready reads the server's own status, since an answer on the port could come
// from another server that took it first.
func (l *local) ready() bool {
	status, _ := os.ReadFile(filepath.Join(l.data(), "postmaster.pid"))
	lines := strings.Split(string(status), "\n")
	return len(lines) > 7 && strings.TrimSpace(lines[0]) == strconv.Itoa(l.server.PID()) &&
		strings.TrimSpace(lines[7]) == "ready"
}

func (l *local) exitReason() error {
	log, _ := os.ReadFile(l.log())
	if bytes.Contains(log, []byte("could not bind")) {
		return fmt.Errorf("%w: %s", errPortTaken, address(l.port))
	}
	return fmt.Errorf("postgres exited: %s", lastLines(log))
}

func lastLines(output []byte) string {
	lines := strings.Split(strings.TrimSpace(string(output)), "\n")
	return strings.Join(lines[max(0, len(lines)-5):], "\n")
}

func (l *local) crash() error { return l.stop("immediate") }

// stop takes one of pg_ctl's shutdown modes.
func (l *local) stop(mode string) error {
	if !l.running() {
		return nil
	}
	l.requestStop(mode)
	select {
	case <-l.server.Done():
		return nil
	case <-time.After(cleanupTimeout):
		l.server.Kill()
		return fmt.Errorf("postgres ignored a request for %s shutdown and was killed", mode)
	}
}

func (l *local) close() error {
	defer l.release()
	if l.opts.Dir != "" {
		return l.stop("fast")
	}
	return errors.Join(l.crash(), os.RemoveAll(l.dir))
}
