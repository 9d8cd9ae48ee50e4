package devservers

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/network"
	"github.com/moby/moby/client"
	"github.com/testcontainers/testcontainers-go"
	tclog "github.com/testcontainers/testcontainers-go/log"
)

const (
	defaultImage  = "postgres:17-alpine"
	containerPort = "5432/tcp"

	// pullTimeout leaves the next source a chance: testcontainers would retry a
	// failing pull for 15 minutes.
	pullTimeout = 4 * time.Minute
)

// docker is a server in a container.
type docker struct {
	password  string
	port      int
	container testcontainers.Container
}

func startDocker(ctx context.Context, opts PostgresOptions) (backend, error) {
	if opts.Dir != "" {
		return nil, errors.New("a container cannot keep its data in a directory; use docker-compose.yml")
	}
	provider, err := testcontainers.NewDockerProvider(testcontainers.WithLogger(tclog.NewNoopLogger()))
	if err != nil {
		return nil, fmt.Errorf("no engine answers: %w", err)
	}
	defer func() { _ = provider.Close() }()

	image := cmp.Or(os.Getenv(EnvImage), defaultImage)
	opts.progress("starting Postgres in Docker from " + image)
	d := &docker{password: opts.password()}
	err = onPort(opts.Port, func(port int) error {
		d.port = port
		name := "semel-postgres-" + strings.ToLower(rand.Text())
		err := d.create(ctx, name, image, opts)
		if err == nil {
			err = d.start(ctx)
		}
		if err != nil {
			d.discard(provider, name)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return d, nil
}

func (d *docker) create(ctx context.Context, name, image string, opts PostgresOptions) (err error) {
	ctx, cancel := context.WithTimeout(ctx, pullTimeout)
	defer cancel()
	d.container, err = testcontainers.GenericContainer(ctx, testcontainers.GenericContainerRequest{
		Logger: tclog.NewNoopLogger(),
		ContainerRequest: testcontainers.ContainerRequest{
			Name:         name,
			Image:        image,
			Env:          map[string]string{"POSTGRES_USER": role, "POSTGRES_PASSWORD": d.password, "POSTGRES_DB": database},
			Cmd:          append([]string{"postgres"}, opts.arguments(nil)...),
			ExposedPorts: []string{containerPort},
			// An immediate shutdown, which is what Crash promises.
			ConfigModifier: func(config *container.Config) { config.StopSignal = "SIGQUIT" },
			// A port of our choice: one of Docker's would change at a restart.
			HostConfigModifier: func(config *container.HostConfig) {
				config.ShmSize = 256 << 20
				config.PortBindings = network.PortMap{network.MustParsePort(containerPort): {
					{HostIP: netip.MustParseAddr(loopback), HostPort: strconv.Itoa(d.port)},
				}}
			},
		},
	})
	return err
}

// discard also goes by name, since a cancelled creation returns no container
// although the engine may have made one.
func (d *docker) discard(provider *testcontainers.DockerProvider, name string) {
	_ = d.close()
	ctx, cancel := context.WithTimeout(context.Background(), cleanupTimeout)
	defer cancel()
	_, _ = provider.Client().ContainerRemove(ctx, name, client.ContainerRemoveOptions{Force: true, RemoveVolumes: true})
}

func (d *docker) url() string { return serverURL(d.password, d.port) }

func (d *docker) start(ctx context.Context) error {
	if err := d.container.Start(ctx); err != nil {
		if checkPort(d.port) != nil {
			return fmt.Errorf("%w: %w", errPortTaken, err)
		}
		return err
	}
	return waitFor(ctx, "the container's Postgres on "+address(d.port), func(ctx context.Context) (bool, error) {
		if state, err := d.container.State(ctx); err == nil && !state.Running {
			return true, fmt.Errorf("the container exited: %s", d.lastLog(ctx))
		}
		return holds(ctx, d.url(), "SELECT true")
	})
}

func (d *docker) lastLog(ctx context.Context) string {
	log, err := d.container.Logs(ctx)
	if err != nil {
		return err.Error()
	}
	defer func() { _ = log.Close() }()
	text, _ := io.ReadAll(log)
	return lastLines(text)
}

func (d *docker) crash() error {
	ctx, cancel := context.WithTimeout(context.Background(), cleanupTimeout)
	defer cancel()
	return d.container.Stop(ctx, new(cleanupTimeout/2))
}

func (d *docker) close() error {
	ctx, cancel := context.WithTimeout(context.Background(), cleanupTimeout)
	defer cancel()
	return testcontainers.TerminateContainer(d.container, testcontainers.StopContext(ctx), testcontainers.StopTimeout(0))
}
