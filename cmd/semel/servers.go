package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/spf13/cobra"

	"github.com/semel/semel/internal/dev/devservers"
)

// servers is where the commands find Postgres and NATS.
type servers struct {
	databaseURL, schema       string
	natsURL, natsCreds        string
	natsCA, natsCert, natsKey string
}

func (s *servers) addFlags(root *cobra.Command) {
	flags := root.PersistentFlags()
	flags.StringVar(&s.databaseURL, "database-url", "", "Postgres URL (default $DATABASE_URL, or that of 'semel dev')")
	flags.StringVar(&s.schema, "schema", cmp.Or(os.Getenv("SEMEL_SCHEMA"), "semel"), "Postgres schema of Semel's tables ($SEMEL_SCHEMA)")
	flags.StringVar(&s.natsURL, "nats-url", "", "NATS URL (default $NATS_URL, or that of 'semel dev')")
	flags.StringVar(&s.natsCreds, "nats-creds", os.Getenv("NATS_CREDS"), "NATS credentials file ($NATS_CREDS)")
	flags.StringVar(&s.natsCA, "nats-ca", os.Getenv("NATS_CA"), "file of the CA that signed the NATS server's certificate ($NATS_CA)")
	flags.StringVar(&s.natsCert, "nats-cert", os.Getenv("NATS_CERT"), "client certificate file for NATS ($NATS_CERT)")
	flags.StringVar(&s.natsKey, "nats-key", os.Getenv("NATS_KEY"), "key file of that certificate ($NATS_KEY)")
}

// postgres returns a pool that has answered. The caller closes it.
func (s *servers) postgres(ctx context.Context) (*pgxpool.Pool, error) {
	pool, err := pgxpool.New(ctx, cmp.Or(s.databaseURL, os.Getenv("DATABASE_URL"), localPostgres()))
	if err != nil {
		return nil, fmt.Errorf("read the Postgres URL: %w", err)
	}
	connecting, cancel := context.WithTimeout(ctx, answerWait(pool.Config()))
	defer cancel()
	if err := pool.Ping(connecting); err != nil {
		pool.Close()
		return nil, fmt.Errorf("connect to Postgres (set DATABASE_URL, or start `semel dev`): %w", err)
	}
	return pool, nil
}

// localPostgres is the URL of this user's `semel dev`, or else that of docker-compose.yml.
func localPostgres() string { return cmp.Or(devURL("DATABASE_URL"), devservers.ComposePostgresURL()) }

// answerWait is how long Postgres has for its first answer. A URL's
// connect_timeout counts for each address that is tried, and once more for the answer.
func answerWait(config *pgxpool.Config) time.Duration {
	if each := config.ConnConfig.ConnectTimeout; each > 0 {
		return each * time.Duration(len(config.ConnConfig.Fallbacks)+2)
	}
	return 20 * time.Second
}

// jetStream connects to NATS. The caller closes the handle's Conn.
func (s *servers) jetStream(options ...nats.Option) (jetstream.JetStream, error) {
	options = append(options, nats.Name("semel"), nats.MaxReconnects(-1))
	if s.natsCreds != "" {
		options = append(options, nats.UserCredentials(s.natsCreds))
	}
	if s.natsCA != "" {
		options = append(options, nats.RootCAs(s.natsCA))
	}
	if s.natsCert != "" || s.natsKey != "" {
		options = append(options, nats.ClientCert(s.natsCert, s.natsKey))
	}
	conn, err := nats.Connect(cmp.Or(s.natsURL, os.Getenv("NATS_URL"), devURL("NATS_URL"), devservers.ComposeNATSURL()), options...)
	if err != nil {
		return nil, fmt.Errorf("connect to NATS (set NATS_URL, or start `semel dev`): %w", err)
	}
	return jetstream.New(conn)
}
