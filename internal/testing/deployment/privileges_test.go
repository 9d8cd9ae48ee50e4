package deployment_test

import (
	"crypto/rand"
	"fmt"
	"net/url"
	"os"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/internal/dev/devservers"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/migrations"
)

func TestEverythingWorksForARoleThatOwnsNothing(t *testing.T) {
	t.Parallel()
	// A server of its own, since a role outlives its database.
	s := newSite(t, testenv.NewPrivate(t))
	must(t, migrations.Up(t.Context(), s.Pool, ""))
	grants, err := os.ReadFile("testdata/grants.sql")
	must(t, err)
	password := rand.Text()
	s.Exec(`CREATE ROLE semel_worker LOGIN PASSWORD '` + password + `';
		REVOKE TEMPORARY ON DATABASE semel FROM PUBLIC; REVOKE ALL ON ALL FUNCTIONS IN SCHEMA semel FROM PUBLIC;` + string(grants))
	u, err := url.Parse(s.DatabaseURL)
	must(t, err)
	u.User = url.UserPassword("semel_worker", password)
	s.pool = testenv.Pool(t, u.String())
	s.exercise()
	if _, err := s.pool.Exec(t.Context(), `DELETE FROM semel.admin_audit`); err == nil || !strings.Contains(err.Error(), "permission denied") {
		t.Errorf("the role is not restricted: %v", err)
	}
}

// serverLog passes on the server's errors. A client is told of a denial only
// asynchronously, and the relay has a connection of its own.
type serverLog struct {
	server.Logger
	to *refusals
}

func (l serverLog) Errorf(format string, args ...any) { _, _ = fmt.Fprintf(l.to, format+"\n", args...) }
func (serverLog) Noticef(string, ...any)              {}
func (serverLog) Warnf(string, ...any)                {}

func TestEverythingWorksOverTLSWithTheLeastNATSPermissions(t *testing.T) {
	t.Parallel()
	t.Run("short ack subjects", func(t *testing.T) { exerciseWithLeastPermissions(t, false) })
	t.Run("long ack subjects", func(t *testing.T) { exerciseWithLeastPermissions(t, true) })
}

func exerciseWithLeastPermissions(t *testing.T, longAcks bool) {
	t.Parallel()
	config, err := server.ProcessConfigFile("testdata/nats.conf")
	must(t, err)
	tlsConfig, _, err := devservers.SelfSigned()
	must(t, err)
	n, err := devservers.StartNATS(devservers.NATSOptions{Quick: true, TLS: tlsConfig, Configure: func(o *server.Options) {
		o.Users, o.FeatureFlags = config.Users, map[string]bool{server.FeatureFlagJsAckFormatV2: longAcks}
	}})
	must(t, err)
	t.Cleanup(func() { must(t, n.Close()) })
	as := func(user string) jetstream.JetStream {
		_, js := testenv.Connect(t, n.URL(), nats.Secure(tlsConfig), nats.UserInfo(user, "change-me"))
		return js
	}
	env := testenv.New(t)
	env.JS = as("admin")
	s := newSite(t, env)
	s.worker, s.producer = as("worker"), as("producer")
	n.Server().SetLogger(serverLog{to: &s.log}, false, false)
	s.exercise()

	must(t, s.worker.Conn().Publish("$JS.API.STREAM.PURGE.TASKS", nil))
	testenv.Eventually(t, "the server to deny what is not permitted", func() bool {
		s.log.mu.Lock()
		defer s.log.mu.Unlock()
		return len(s.log.lines) > 0
	})
}
