//go:build deployment

package release_test

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/testing/testenv"
)

// site is one user's deployment. Its programs run with the least privileges that
// the release documented, and nobody grants them more after the migration.
type site struct {
	*testenv.Env
	t        testing.TB
	format   int // the release's
	provider *provider
	roles    map[string]string // the URL with which each logs in

	programs programs // those that it now starts
	upgraded bool
	started  []*process.Process
	workers  map[string]*process.Process // by consumer; nil once it is stopped
	servers  map[string]server           // "app", "proxy" and "gateway"
	killed   []int                       // process ids

	submitted []submission
	// due is when the records that were hastened fall due.
	due time.Time
}

// A server is a program that takes requests, and so is not listed as a copy.
type server struct {
	*process.Process
	url string
}

var operatorGrants = regexp.MustCompile(`(?m)^GRANT .* TO semel_operator;$`)

func newSite(t testing.TB, r release, old programs) *site {
	s := &site{
		Env: testenv.NewPrivate(t), // A role outlives its database.
		t:   t, format: r.format, provider: startProvider(t), programs: old,
		roles: map[string]string{}, workers: map[string]*process.Process{}, servers: map[string]server{},
	}
	s.Stream("TASKS", "tasks.>")
	s.eventStream(jetstream.StreamConfig{Name: "EVENTS", Subjects: []string{"events.>"}})
	s.roles["owner"] = s.DatabaseURL
	for _, role := range []string{"semel_worker", "semel_operator"} {
		password := rand.Text()
		s.Exec(`CREATE ROLE ` + role + ` LOGIN PASSWORD '` + password + `'`)
		u, err := url.Parse(s.DatabaseURL)
		must(t, err)
		u.User = url.UserPassword(role, password)
		s.roles[role] = u.String()
	}
	s.Exec(`ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC;
		CREATE TABLE facts (seq bigint GENERATED ALWAYS AS IDENTITY, at timestamptz DEFAULT clock_timestamp(), fact text);
		GRANT INSERT ON facts TO semel_worker`)
	s.succeed("owner", old.semel, "migrate")
	s.Exec(readFile(t, old.source, r.grants))
	s.Exec(strings.Join(operatorGrants.FindAllString(readFile(t, old.source, "docs/operations.md"), -1), "\n"))
	return s
}

// eventStream makes a stream that soon forgets message ids, so that it hides no repeat.
func (s *site) eventStream(config jetstream.StreamConfig) {
	config.Duplicates = 100 * time.Millisecond
	s.StreamWith(config)
}

func (s *site) start(role, path string, args ...string) *process.Process {
	p := testenv.Start(s.t, process.Options{Path: path, Args: args,
		Env: []string{"DATABASE_URL=" + s.roles[role], "NATS_URL=" + s.NATS.URL(), "PROVIDER_URL=" + s.provider.url}})
	s.started = append(s.started, p)
	return p
}

// succeed runs a program to its end, and returns its standard output.
func (s *site) succeed(role, path string, args ...string) string {
	s.t.Helper()
	p := s.start(role, path, args...)
	if code := testenv.Wait(s.t, p); code != 0 {
		s.t.Fatalf("%q exited with %d:\n%s", args, code, p.Output())
	}
	return p.Stdout()
}

// fail requires that a program ends by itself, in failure, and says why.
func (s *site) fail(why, role, path string, args ...string) {
	s.t.Helper()
	p := s.start(role, path, args...)
	if code := testenv.Wait(s.t, p); code != 1 || !strings.Contains(p.Output(), why) {
		s.t.Errorf("%q exited with %d, want 1 and %q:\n%s", args, code, why, p.Output())
	}
}

func (s *site) stop(p *process.Process) {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(s.t.Context(), testenv.Timeout)
	defer cancel()
	if code, err := p.Stop(ctx); code != 0 || err != nil {
		s.t.Errorf("a program stopped with %d, %v:\n%s", code, err, p.Output())
	}
}

// worker returns the consumer's worker, which it starts if there is none. Every
// consumer that has had one gets one after the upgrade.
func (s *site) worker(name string) *process.Process {
	if s.workers[name] == nil {
		s.workers[name] = s.start("semel_worker", s.programs.app, "-mended="+strconv.FormatBool(s.upgraded), "worker", name)
	}
	return s.workers[name]
}

func (s *site) stopWorker(name string) {
	if p := s.workers[name]; p != nil {
		s.stop(p)
	}
	s.workers[name] = nil
}

func (s *site) killWorker(name string) {
	s.workers[name].Kill()
	s.killed = append(s.killed, s.workers[name].PID())
	s.workers[name] = nil
}

func (s *site) serverArgs(name string) (path string, args []string) {
	switch name {
	case "proxy":
		return s.programs.semel, []string{"proxy", "--listen", "127.0.0.1:0", "--upstream", s.provider.url}
	case "gateway":
		return s.programs.semel, []string{"mcp", "--listen", "127.0.0.1:0", "--upstream", s.provider.url + "/mcp"}
	}
	return s.programs.app, []string{"serve"}
}

var listening = regexp.MustCompile(`Listening on (http://\S+),`)

// server returns the URL of a server, which it starts if need be.
func (s *site) server(name string) string {
	if _, ok := s.servers[name]; !ok {
		path, args := s.serverArgs(name)
		p := s.start("semel_worker", path, args...)
		testenv.Eventually(s.t, name+" to listen", func() bool { return listening.MatchString(p.Output()) })
		s.servers[name] = server{p, listening.FindStringSubmatch(p.Output())[1]}
	}
	return s.servers[name].url
}

// facts counts what has happened where a user would see it: the rows in the table
// "facts", "event ..." for each message that was published, and the provider's calls.
type facts map[string]int

func (s *site) facts() facts {
	found := s.provider.facts()
	for _, row := range s.rows() {
		found[row]++
	}
	streams := s.JS.StreamNames(s.t.Context())
	for name := range streams.Name() {
		if strings.HasPrefix(name, "EVENTS") {
			for _, event := range s.events(name) {
				found[event]++
			}
		}
	}
	must(s.t, streams.Err())
	return found
}

// rows has the oldest first.
func (s *site) rows() []string {
	return testenv.Value[[]string](s.Env, `SELECT ARRAY(SELECT fact FROM facts ORDER BY seq)`)
}

// events has the oldest first.
func (s *site) events(stream string) (events []string) {
	for _, message := range s.Messages(stream) {
		var text string
		must(s.t, json.Unmarshal(message.Data, &text))
		events = append(events, "event "+text)
	}
	return events
}
