//go:build slow || deployment

package main

import (
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"

	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestDemoCountsBothSidesAndServesItsData(t *testing.T) {
	t.Parallel()
	p, tmp := devStart(t, "demo", "--orders", "400", "--charges", "50", "--ui")
	devAwait(t, p, "Act 2")
	devAwait(t, p, "Semel lost nothing and doubled nothing")
	for what, want := range map[string]struct{ tasks, doubled int }{
		"rows in Postgres": {400, 20}, "events in the stream": {400, 20}, "charges at the provider": {50, 5},
		"mails sent by the tool": {40, 8},
	} {
		row := devAwait(t, p, what+` +(\d+) +(\d+) +(\d+) +(\d+) +(\d+) +(\d+)\n`)
		var n [6]int
		for i := range n {
			n[i], _ = strconv.Atoi(row[i+1])
		}
		if n[2] < want.doubled || n[0] != want.tasks-n[1]+n[2] || [3]int(n[3:]) != [3]int{want.tasks, 0, 0} {
			t.Errorf("unexpected counts: %s", row[0])
		}
	}
	if len(regexp.MustCompile(`100%, +[1-9]\d* killed.*100%, +[1-9]\d* killed`).FindAllString(p.Stdout(), -1)) < 2 {
		t.Error("an act killed no workers")
	}
	if strings.ContainsAny(p.Stdout(), "\x1b\r") {
		t.Error("terminal codes in a pipe")
	}

	address := devAwait(t, p, `console is at (http://\S+)\s`)[1]
	for _, parked := range []string{"dead +permanent", "dead +undecodable", "conflict +conflict", "held +effect_unknown", "held +look_alike"} {
		devAwait(t, p, parked)
	}
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	resp, err := client.Get(address)
	devMust(t, err)
	defer resp.Body.Close()
	if page, err := io.ReadAll(resp.Body); err != nil || resp.StatusCode != http.StatusOK {
		t.Errorf("the console answered %d, %v: %s", resp.StatusCode, err, page)
	}
	devInterrupt(t, p, 0)
	demoRequireGone(t, tmp)
}

func TestDemoLeavesNothingAfterCtrlC(t *testing.T) {
	t.Parallel()
	for name, moment := range map[string]string{"at the start": "Starting", "among workers": `%, +[1-9]\d* killed`} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p, tmp := devStart(t, "demo")
			devAwait(t, p, moment)
			devInterrupt(t, p, exitInterrupted)
			demoRequireGone(t, tmp)
		})
	}
}

func TestDevKeepsItsDataInADirectory(t *testing.T) {
	t.Parallel()
	dir, err := os.MkdirTemp("", "semel-kept-")
	devMust(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	devMust(t, os.Chmod(dir, 0o755))
	secrets := map[string]bool{}
	for round := range uint64(2) {
		p, _ := devStart(t, "dev", "--postgres-port", "0", "--nats-port", "0", "--dir", dir)
		urls := devAwait(t, p, devURLs)
		if secrets[strings.Split(urls[1], "@")[0]] = true; len(secrets) != 1 {
			t.Errorf("the secret has changed: %v", secrets)
		}
		tag, err := testenv.Pool(t, urls[1]).Exec(t.Context(),
			`CREATE TABLE IF NOT EXISTS kept (); INSERT INTO kept DEFAULT VALUES; SELECT FROM kept`)
		devMust(t, err)
		_, js := testenv.Connect(t, urls[2])
		ack, err := js.Publish(t.Context(), "tasks.a", nil)
		devMust(t, err)
		if uint64(tag.RowsAffected()) != round+1 || ack.Sequence != round+1 {
			t.Errorf("start %d has %d rows and %d messages", round+1, tag.RowsAffected(), ack.Sequence)
		}
		devInterrupt(t, p, 0)
	}
}

// demoRequireGone checks that no file is left, and where /proc shows it, no process.
func demoRequireGone(t *testing.T, tmp string) {
	t.Helper()
	devRequireEmpty(t, tmp)
	testenv.Eventually(t, "the demo's processes to end", func() bool { return demoProcesses(t, tmp) == 0 })
}

// demoProcesses counts the processes that were started in the demo's directory.
func demoProcesses(t *testing.T, tmp string) (n int) {
	t.Helper()
	links, err := filepath.Glob("/proc/[0-9]*/cwd")
	devMust(t, err)
	for _, link := range links {
		if dir, err := os.Readlink(link); err == nil && strings.HasPrefix(dir, tmp) {
			n++
		}
	}
	return n
}

func TestDevServesUntilInterruptedAndLeavesNothing(t *testing.T) {
	t.Parallel()
	p, tmp := devStart(t, "dev", "--postgres-port", "0", "--nats-port", "0")
	urls := devAwait(t, p, devURLs)
	if p.Stdout() != urls[0] {
		t.Errorf("standard output is not just the assignments: %q", p.Stdout())
	}
	var version int
	devMust(t, testenv.Pool(t, urls[1]).QueryRow(t.Context(), `SELECT min(version) FROM semel.migrations`).Scan(&version))
	_, js := testenv.Connect(t, urls[2])
	if ack, err := js.Publish(t.Context(), "tasks.a", nil); err != nil || ack.Stream != "TASKS" || version != 1 {
		t.Errorf("not ready for use: %+v, %v, version %d", ack, err, version)
	}

	taken, err := url.Parse(urls[2])
	devMust(t, err)
	second, secondTmp := devStart(t, "dev", "--postgres-port", "0", "--nats-port", taken.Port())
	devOutcome{status: testenv.Wait(t, second), stderr: second.Stderr()}.require(t, 1, taken.Port())
	devRequireEmpty(t, secondTmp)

	devInterrupt(t, p, 0)
	devRequireEmpty(t, tmp)
}

func TestDevLetsInOnlyItsOwnUsersCommandsAndExamples(t *testing.T) {
	t.Parallel()
	home := t.TempDir()
	asUser := func(program string, args ...string) *process.Process {
		return testenv.Start(t, process.Options{Path: testenv.Build(t, program), Args: args, Env: devHome(home)})
	}
	dev := asUser(".", "dev", "--postgres-port", "0", "--nats-port", "0")
	urls := devAwait(t, dev, devURLs)

	database, err := url.Parse(urls[1])
	devMust(t, err)
	database.User = url.UserPassword("app", "semel")
	if _, err := pgx.Connect(t.Context(), database.String()); err == nil || !strings.Contains(err.Error(), "password authentication failed") {
		t.Errorf("Postgres with a known password: %v", err)
	}
	if _, err := nats.Connect("nats://" + urls[2][strings.Index(urls[2], "@")+1:]); err == nil || !strings.Contains(err.Error(), "Authorization Violation") {
		t.Errorf("NATS with no secret: %v", err)
	}
	files := func() (found []string) {
		devMust(t, filepath.WalkDir(home, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.Type().IsRegular() {
				found = append(found, path)
			}
			return err
		}))
		return found
	}
	for _, file := range files() {
		if info, err := os.Stat(file); err != nil || info.Mode().Perm() != 0o600 {
			t.Errorf("%s: %v, %v", file, info.Mode(), err)
		}
	}

	asUser("github.com/semel/semel/examples/orders")
	submit := asUser(".", "submit", "tasks.orders.place", "--key", "o1", "--wait", `{"order_id":"o1","sku":"a","quantity":1,"cents":100}`)
	devOutcome{status: testenv.Wait(t, submit), stdout: submit.Output()}.require(t, 0, "o1")
	devInterrupt(t, dev, 0)
	if left := files(); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}
