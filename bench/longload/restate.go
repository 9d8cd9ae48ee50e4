package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"time"

	restate "github.com/restatedev/sdk-go"
	"github.com/restatedev/sdk-go/ingress"
	"github.com/restatedev/sdk-go/server"

	"github.com/semel/semel/bench/internal/job"
	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/kit/pace"
)

// The ports are Restate's defaults, which are free in a network namespace of one's own.
const (
	restateIngress = "http://127.0.0.1:8080"
	restateAdmin   = "http://127.0.0.1:9070"
	restateWorker  = "127.0.0.1:9080"
)

func serveRestate(ctx context.Context, turns int) error {
	agent := restate.NewServiceHandler(func(ctx restate.Context, order job.Order) (answer string, _ error) {
		for turn := 1; turn <= turns; turn++ {
			arguments, err := restate.Run(ctx, func(restate.RunContext) (string, error) { return job.AskModel(order, turn), nil })
			if err != nil {
				return "", err
			}
			if answer, err = restate.Run(ctx, func(restate.RunContext) (string, error) { return job.UseTool(arguments), nil }); err != nil {
				return "", err
			}
		}
		return answer, nil
	})
	// By default it logs each task, which Semel does not.
	errorsOnly := slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelError})
	return server.NewRestate().WithLogger(errorsOnly, true).Bind(restate.NewService("Agent").Handler("Run", agent)).Start(ctx, restateWorker)
}

func requireOnlyLoopback() error {
	interfaces, err := net.Interfaces()
	if err != nil {
		return err
	}
	return onlyLoopback(interfaces)
}

func onlyLoopback(interfaces []net.Interface) error {
	for _, i := range interfaces {
		if i.Flags&net.FlagLoopback == 0 {
			return fmt.Errorf("restate-server is not started, since it looks for a new release and could do so through %s; "+
				"run this under `unshare -n`, after `ip link set lo up`", i.Name)
		}
	}
	if len(interfaces) == 0 {
		return errors.New("restate-server is not started, since the network's interfaces cannot be listed")
	}
	return nil
}

func (b *bench) restateWith(turns, partitions int) contender {
	return contender{fmt.Sprintf("Restate, partitions: %d", partitions), func(ctx context.Context, s *system) error {
		node, err := b.startRestate(s, partitions)
		if err != nil {
			return err
		}
		s.store = func(context.Context) ([]int, error) { return []int{node.PID()}, node.Alive() }
		self, err := os.Executable()
		if err != nil {
			return err
		}
		if err := s.startWorker(process.Options{Path: self, Args: []string{workerCommand, "-restate", "-turns", strconv.Itoa(turns)}}); err != nil {
			return err
		}
		web := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 4096}}
		s.onClose(web.CloseIdleConnections)
		agent := ingress.Service[job.Order, string](ingress.NewClient(restateIngress, ingress.WithHttpClient(web)), "Agent", "Run")
		s.submit = func(ctx context.Context, key string) error {
			order := job.Order{ID: key}
			answer, err := agent.Request(ctx, order, restate.WithIdempotencyKey(key))
			return checkAnswer(order, turns, answer, err)
		}
		for {
			if err = register(ctx, web); err == nil {
				err = s.submit(ctx, "first")
			}
			if err == nil {
				return nil
			}
			if node.Exited() || !pace.Sleep(ctx, 100*time.Millisecond) {
				return fmt.Errorf("%w\n%s", err, node.Tail(20))
			}
		}
	}}
}

func (b *bench) startRestate(s *system, partitions int) (*process.Process, error) {
	if err := requireOnlyLoopback(); err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp("", "semel-restate-")
	if err != nil {
		return nil, err
	}
	s.onClose(func() { _ = os.RemoveAll(dir) })
	node, err := process.Start(process.Options{Path: b.restate, Dir: dir, Hide: "RESTATE_", Env: []string{
		"DO_NOT_TRACK=1", "RESTATE_DISABLE_TELEMETRY=true", "RESTATE_LOG_FILTER=error",
		"RESTATE_LISTEN_MODE=tcp", "RESTATE_BIND_IP=127.0.0.1", "RESTATE_ADVERTISED_HOST=127.0.0.1",
		"RESTATE_DEFAULT_NUM_PARTITIONS=" + strconv.Itoa(partitions),
	}})
	if err == nil {
		s.onClose(node.Kill)
	}
	return node, err
}

// register tells the server of the worker. It fails until both have started.
func register(ctx context.Context, web *http.Client) error {
	deployment := strings.NewReader(`{"uri": "http://` + restateWorker + `"}`)
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, restateAdmin+"/deployments", deployment)
	if err != nil {
		return err
	}
	req.Header.Set("Content-Type", "application/json")
	resp, err := web.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err == nil && resp.StatusCode/100 != 2 {
		return fmt.Errorf("register the worker: %s: %s", resp.Status, body)
	}
	return err
}
