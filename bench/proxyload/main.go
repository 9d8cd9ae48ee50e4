// Proxyload measures a real `semel proxy` and `semel mcp`: their peak memory under loads that are meant to
// exhaust them. It needs Linux, and prints Markdown.
//
//	go build -o /tmp/semel ./cmd/semel
//	go run -C bench ./proxyload -semel /tmp/semel
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"net/http/httptest"
	"os"
	"os/signal"
	"regexp"
	"strconv"
	"time"

	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/internal/dev/process"
)

type rig struct {
	semel string
	// capMB, if set, is the proxy's limit on writable memory, beyond which it dies.
	capMB    int
	database string
}

func main() {
	r := new(rig)
	flag.StringVar(&r.semel, "semel", "semel", "`path` of the command")
	flag.IntVar(&r.capMB, "cap", 0, "run the proxy under prlimit --data, with this many `MB`")
	only := flag.String("only", "", "run only the loads that match this `regexp`")
	flag.Parse()
	chosen, err := regexp.Compile(*only)
	if err == nil {
		err = r.run(chosen)
	}
	if err != nil {
		log.Fatal(err)
	}
}

func (r *rig) run(chosen *regexp.Regexp) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	postgres, err := devservers.StartPostgres(ctx, devservers.PostgresOptions{Own: true})
	if err != nil {
		return err
	}
	defer postgres.Close()
	r.database = postgres.URL()
	service := httptest.NewServer(upstream())
	defer service.Close()

	fmt.Println("| Load | Peak resident | Answers | Slowest refusal | Small requests beside it |\n|---|---:|---|---:|---|")
	for _, l := range loads() {
		if chosen.MatchString(l.name) {
			err = errors.Join(err, r.with(ctx, "proxy", service.URL, l.measure))
		}
	}
	server := httptest.NewServer(tools())
	defer server.Close()
	for _, l := range gatewayLoads() {
		if chosen.MatchString(l.name) {
			err = errors.Join(err, r.with(ctx, "mcp", server.URL, l.measure))
		}
	}
	return err
}

type proxy struct {
	*process.Process
	address string
}

var (
	listening    = regexp.MustCompile(`Listening on http://(\S+),`)
	causeOfDeath = regexp.MustCompile(`(?m)^(runtime|fatal error|panic)\b.*`)
)

func (r *rig) with(ctx context.Context, subcommand, upstream string, use func(context.Context, proxy) error) error {
	command := []string{r.semel, subcommand, "--listen", "127.0.0.1:0", "--upstream", upstream, "--database-url", r.database}
	if r.capMB > 0 {
		// The limit also counts the stack that is set aside for each thread, which is 8 MB by default.
		command = append([]string{"prlimit", "--stack=1048576", fmt.Sprint("--data=", r.capMB*1_000_000)}, command...)
	}
	started, err := process.Start(process.Options{Path: command[0], Args: command[1:]})
	if err != nil {
		return err
	}
	defer started.Kill()
	for ctx.Err() == nil && started.Alive() == nil {
		if match := listening.FindStringSubmatch(started.Output()); match != nil {
			err := use(ctx, proxy{started, match[1]})
			if started.Exited() {
				return fmt.Errorf("the proxy died: %s", causeOfDeath.FindString(started.Output()))
			}
			return err
		}
		time.Sleep(10 * time.Millisecond)
	}
	return errors.Join(ctx.Err(), started.Alive())
}

var highWaterMark = regexp.MustCompile(`VmHWM:\s*(\d+) kB`)

func (p proxy) peakMB() (int, error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID()))
	match := highWaterMark.FindSubmatch(status)
	if match == nil {
		return 0, errors.Join(errors.New("the proxy's peak memory cannot be read"), err)
	}
	kib, err := strconv.Atoi(string(match[1]))
	return kib * 1024 / 1_000_000, err
}
