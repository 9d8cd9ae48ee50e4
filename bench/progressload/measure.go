package main

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/kit/pace"
	"github.com/semel/semel/internal/testing/wirefault"
)

// reader is the event stream of a task that waits to be told to write.
type reader struct {
	key      string
	response *http.Response
	lines    *bufio.Scanner
}

// connect starts n tasks, and returns a reader of each once that has seen its task wait.
func (r *rig) connect(ctx context.Context, url string, n int) ([]*reader, error) {
	readers := make([]*reader, n)
	var all errgroup.Group
	all.SetLimit(64)
	for i := range readers {
		r.started++
		readers[i] = &reader{key: fmt.Sprint("task-", r.started)}
		all.Go(func() error { return consumer.Submit(ctx, r.js, "tasks.talk", readers[i].key, 0) })
	}
	err := cmp.Or(all.Wait(), until(ctx, func() (parked bool, err error) {
		err = r.pool.QueryRow(ctx, `SELECT count(*) = $1 FROM semel.task_pending WHERE state = 'waiting'`, n).Scan(&parked)
		return parked, err
	}))
	if err != nil {
		return nil, err
	}
	for _, reader := range readers {
		all.Go(func() error { return reader.open(ctx, url) })
	}
	return readers, all.Wait()
}

func (r *reader) open(ctx context.Context, url string) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url+"/tasks/"+r.key+"/events", nil)
	if err != nil {
		return err
	}
	request.Header.Set("Authorization", "Bearer "+token)
	if r.response, err = http.DefaultClient.Do(request); err != nil { //nolint:bodyclose // The end of ctx closes it.
		return err
	}
	for r.lines = bufio.NewScanner(r.response.Body); r.lines.Scan(); {
		if strings.Contains(r.lines.Text(), `"waiting"`) {
			return nil
		}
	}
	return fmt.Errorf("the stream of %s has ended, with %s: %w", r.key, r.response.Status, r.lines.Err())
}

// hear has a task write, and returns how long each event took to come.
func (r *rig) hear(ctx context.Context, from *reader, events int) (delays []time.Duration, err error) {
	if _, err := r.client.Signal(ctx, nil, from.key, "go", events); err != nil {
		return nil, err
	}
	for from.lines.Scan() {
		data, isData := bytes.CutPrefix(from.lines.Bytes(), []byte("data: "))
		var event struct{ Value word }
		if isData && json.Unmarshal(data, &event) == nil && event.Value.At != 0 {
			delays = append(delays, time.Since(time.UnixMicro(event.Value.At)))
		}
	}
	if len(delays) != events {
		return nil, fmt.Errorf("%s has given %d events of %d: %w", from.key, len(delays), events, from.lines.Err())
	}
	return delays, nil
}

// stream returns the delays of all events, sorted.
func (r *rig) stream(ctx context.Context, tasks int, duration time.Duration) (sorted []time.Duration, err error) {
	server, url, err := r.startServer(ctx, r.servers.Postgres.URL())
	if err != nil {
		return nil, err
	}
	defer server.Kill()
	readers, err := r.connect(ctx, url, tasks)
	if err != nil {
		return nil, err
	}
	delays := make([][]time.Duration, tasks)
	var all errgroup.Group
	for i, reader := range readers {
		all.Go(func() (err error) {
			delays[i], err = r.hear(ctx, reader, int(duration/eventEvery))
			return err
		})
	}
	err = all.Wait()
	return slices.Sorted(slices.Values(slices.Concat(delays...))), err
}

// idleness is what idle readers cost. The traffic is the server's, and the time that Postgres is busy includes the worker's polls.
type idleness struct {
	wirefault.Traffic
	busyMillis float64
	peakBytes  int64
	firstEvent time.Duration
}

// settle outlasts the time for which a new reader's key counts as busy.
const settle = 4 * time.Second

func (r *rig) idle(ctx context.Context, n int, window time.Duration) (cost idleness, err error) {
	wire, err := wirefault.StartPostgres(r.servers.Postgres.URL())
	if err != nil {
		return cost, err
	}
	defer wire.Close()
	server, url, err := r.startServer(ctx, wire.URL())
	if err != nil {
		return cost, err
	}
	defer server.Kill()
	readers, err := r.connect(ctx, url, n)
	if err != nil {
		return cost, err
	}
	var busy [2]float64
	for i, wait := range []time.Duration{settle, window} {
		pace.Sleep(ctx, wait)
		cost.Traffic = wire.TakeTraffic()
		if err := r.pool.QueryRow(ctx, `SELECT active_time FROM pg_stat_database WHERE datname = current_database()`).Scan(&busy[i]); err != nil {
			return cost, err
		}
	}
	cost.busyMillis, cost.peakBytes = busy[1]-busy[0], peakBytes(server.PID())
	var first []time.Duration
	for _, reader := range readers[:min(n, 9)] {
		delays, err := r.hear(ctx, reader, 2)
		if err != nil {
			return cost, err
		}
		first = append(first, delays[0])
	}
	slices.Sort(first)
	cost.firstEvent = first[len(first)/2]
	return cost, nil
}

// peakBytes is 0 where there is no /proc.
func peakBytes(pid int) int64 {
	var kilobytes int64
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, line, _ := strings.Cut(string(status), "VmHWM:")
	_, _ = fmt.Sscan(line, &kilobytes)
	return kilobytes << 10
}
