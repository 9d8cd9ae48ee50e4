package main

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
)

// describe opens the report with the hardware, the versions and the method.
func (b *bench) describe(ctx context.Context) error {
	var postgres, settings string
	var durable bool
	err := b.admin.QueryRow(ctx, `
		SELECT current_setting('server_version'),
			string_agg(name || '=' || current_setting(name), ', ' ORDER BY name),
			current_setting('fsync') = 'on' AND current_setting('synchronous_commit') = 'on'
		FROM pg_settings WHERE name IN ('fsync', 'synchronous_commit', 'full_page_writes', 'shared_buffers', 'max_wal_size')`).
		Scan(&postgres, &settings, &durable)
	if err != nil {
		return err
	}
	if !durable {
		return fmt.Errorf("commits must be durable, but Postgres has %s", settings)
	}
	hardware := fmt.Sprintf("%s/%s, %d cores", runtime.GOOS, runtime.GOARCH, runtime.NumCPU())
	if cpu := procField("/proc/cpuinfo", "model name"); cpu != "" {
		hardware += fmt.Sprintf(" (%s), %.0f GB of memory", cpu, float64(procBytes("/proc/meminfo", "MemTotal"))/1e9)
	}
	b.report.text("# Benchmark")
	b.report.text("- Machine: %s, shared by the worker, Postgres and NATS.\n- Postgres %s: %s.\n- NATS %s, one server, file storage.\n- %s.",
		hardware, postgres, settings, b.js.Conn().ConnectedServerVersion(), strings.Join(versions(), ", "))
	b.report.text("Each run has its own worker process, database and streams. The worker is warmed up, its consumer is paused while the backlog "+
		"is stored, and the clock runs from its resumption until the last event is in its stream. Rows and events are then counted, and a wrong count "+
		"fails the benchmark. Rates are distinct orders a second: medians over interleaved rounds (%d), with their range. Ratios are of medians.", b.rounds)
	return nil
}

func versions() []string {
	list := []string{runtime.Version()}
	named := []string{"pgx/v5", "nats.go", "watermill", "watermill-sql/v4", "watermill-nats/v2", "dbos-transact-golang", "river"}
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, dep := range info.Deps {
			if i := slices.IndexFunc(named, func(name string) bool { return strings.HasSuffix(dep.Path, "/"+name) }); i >= 0 {
				name, _, _ := strings.Cut(named[i], "/")
				list = append(list, name+" "+dep.Version)
			}
		}
	}
	return list
}

// procField reads a "name: value" line from a file in /proc. It is empty on systems without one.
func procField(path, name string) string {
	data, _ := os.ReadFile(path)
	for line := range strings.Lines(string(data)) {
		if key, value, _ := strings.Cut(line, ":"); strings.TrimSpace(key) == name {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

// procBytes is procField for a size, and zero without one.
func procBytes(path, name string) int64 {
	kilobytes, _ := strconv.ParseInt(strings.TrimSuffix(procField(path, name), " kB"), 10, 64)
	return kilobytes * 1024
}
