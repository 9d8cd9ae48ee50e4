//go:build docker && unix

package devservers

import (
	"context"
	"crypto/rand"
	"errors"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
)

func output(t *testing.T, command ...string) string {
	t.Helper()
	cmd := exec.Command(command[0], command[1:]...)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v: %v\n%s", command, err, stderr.String())
	}
	return strings.TrimSpace(string(out))
}

// containersWith lists the containers, stopped ones too, whose command has text.
func containersWith(t *testing.T, text string) []string {
	t.Helper()
	all := output(t, "docker", "ps", "--all", "--no-trunc", "--format", "{{.Names}} {{.Command}} {{.Ports}}")
	return slices.DeleteFunc(strings.Split(all, "\n"), func(line string) bool { return !strings.Contains(line, text) })
}

func TestDockerServer(t *testing.T) {
	// With no binaries, Docker is the next source.
	t.Setenv(EnvBin, t.TempDir())
	t.Setenv(EnvSource, "")
	mirror(t, http.NotFound)
	mark := rand.Text()
	p := startPostgres(t, PostgresOptions{Own: true, Settings: map[string]string{"work_mem": "7MB", "cluster_name": mark}})
	if p.Source() != SourceDocker {
		t.Fatalf("the source is %s", p.Source())
	}
	if got := containersWith(t, mark); len(got) != 1 || !strings.Contains(got[0], " 127.0.0.1:") || strings.Count(got[0], "->") != 1 {
		t.Fatalf("want one container with one port, on loopback; got %q", got)
	}
	checkOwnServer(t, p)
	if left := containersWith(t, mark); len(left) > 0 {
		t.Fatalf("left behind: %q", left)
	}
}

func TestAFailedOrCancelledDockerStartLeavesNoContainer(t *testing.T) {
	mark := rand.Text()
	_, err := StartPostgres(t.Context(), PostgresOptions{Source: SourceDocker, Settings: map[string]string{"work_mem": mark}})
	wantError(t, err, "the container exited", "work_mem")

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	ended := make(chan error, 1)
	go func() {
		// The server never answers on the published port, so the start cannot win.
		_, err := StartPostgres(ctx, PostgresOptions{Source: SourceDocker, Settings: map[string]string{"port": "5433", "cluster_name": mark}})
		ended <- err
	}()
	eventually(t, "the container to be made", func() bool { return len(containersWith(t, mark)) > 0 })
	cancel()
	if err := <-ended; !errors.Is(err, context.Canceled) {
		t.Fatalf("got %v", err)
	}
	if left := containersWith(t, mark); len(left) > 0 {
		t.Fatalf("left behind: %q", left)
	}
}

func TestComposeKeepsItsDataAcrossDownAndUp(t *testing.T) {
	var ports [2]int
	for i, name := range []string{"SEMEL_POSTGRES_PORT", "SEMEL_NATS_PORT"} {
		var err error
		ports[i], err = FreePort()
		must(t, err)
		t.Setenv(name, strconv.Itoa(ports[i]))
	}
	const secret = "12e3f0"
	t.Setenv(EnvComposeSecret, secret)
	postgresURL, natsURL := serverURL(secret, ports[0]), "nats://"+secret+"@"+address(ports[1])

	command := []string{"docker", "compose"}
	if exec.Command("docker", "compose", "version").Run() != nil {
		command = []string{"docker-compose"}
	}
	command = append(command, "--file", composeFile, "--project-name", "semel-test-"+strconv.Itoa(os.Getpid()))
	compose := func(args ...string) string { return output(t, slices.Concat(command, args)...) }
	up := func() {
		compose("up", "--detach")
		inspect := append([]string{"docker", "inspect", "--format", "{{.State.Health.Status}}"}, strings.Fields(compose("ps", "-q"))...)
		eventually(t, "both health checks", func() bool {
			time.Sleep(200 * time.Millisecond) // Each look starts a process.
			return output(t, inspect...) == "healthy\nhealthy"
		})
	}
	t.Cleanup(func() { compose("down", "--volumes") })

	up()
	must(t, execute(t.Context(), postgresURL, "CREATE TABLE kept AS SELECT 1"))
	js := connectNATS(t, natsURL)
	createStream(t, js, 1)
	publishAs(t, js, 1)

	compose("down")
	up()
	wantTrue(t, postgresURL, "SELECT EXISTS (TABLE kept) AND current_setting('fsync') = 'on'")
	publishAs(t, js, 2)
}
