package devservers

import (
	"fmt"
	"os"
	"strings"
	"testing"
)

const composeFile = "../../../docker-compose.yml"

func TestTheDevAddressesAgreeEverywhere(t *testing.T) {
	t.Parallel()
	if got := serverURL("semel", DevPostgresPort); got != ComposePostgresURL {
		t.Errorf("Postgres on the dev port has the URL %s", got)
	}
	if got := (&NATS{opts: NATSOptions{Port: DevNATSPort}}).URL(); got != ComposeNATSURL {
		t.Errorf("NATS on the dev port has the URL %s", got)
	}
	compose, err := os.ReadFile(composeFile)
	must(t, err)
	for _, want := range []string{
		fmt.Sprintf(`"127.0.0.1:${SEMEL_POSTGRES_PORT:-%d}:5432"`, DevPostgresPort),
		fmt.Sprintf(`"127.0.0.1:${SEMEL_NATS_PORT:-%d}:4222"`, DevNATSPort),
		fmt.Sprintf("${%s:-%s}", EnvImage, defaultImage),
	} {
		if !strings.Contains(string(compose), want) {
			t.Errorf("docker-compose.yml lacks %s", want)
		}
	}
}
