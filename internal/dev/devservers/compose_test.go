package devservers

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
)

const composeFile = "../../../docker-compose.yml"

func TestTheDevAddressesAgreeEverywhere(t *testing.T) {
	t.Setenv(EnvComposeSecret, "s3")
	if got := ComposePostgresURL(); got != "postgres://app:s3@127.0.0.1:54329/semel?sslmode=disable" {
		t.Errorf("Postgres on the dev port has the URL %s", got)
	}
	if got := ComposeNATSURL(); got != "nats://s3@127.0.0.1:42229" {
		t.Errorf("NATS on the dev port has the URL %s", got)
	}
	compose, err := os.ReadFile(composeFile)
	must(t, err)
	for _, want := range []string{
		fmt.Sprintf(`"127.0.0.1:${SEMEL_POSTGRES_PORT:-%d}:5432"`, DevPostgresPort),
		fmt.Sprintf(`"127.0.0.1:${SEMEL_NATS_PORT:-%d}:4222"`, DevNATSPort),
		fmt.Sprintf("${%s:-%s}", EnvImage, defaultImage),
		fmt.Sprintf("POSTGRES_PASSWORD: ${%s:-}\n", EnvComposeSecret),
	} {
		if !strings.Contains(string(compose), want) {
			t.Errorf("docker-compose.yml lacks %s", want)
		}
	}
}

func TestComposeGivesNATSItsSecretOrDoesNotStartIt(t *testing.T) {
	t.Parallel()
	compose, err := os.ReadFile(composeFile)
	must(t, err)
	dir := t.TempDir()
	script := strings.NewReplacer("$$", "$", "/data", dir).Replace(regexp.MustCompile(`echo "authorization.*`).FindString(string(compose)))
	configure := func(secret string) error {
		cmd := exec.CommandContext(t.Context(), "sh", "-ec", script)
		cmd.Env = []string{EnvComposeSecret + "=" + secret}
		return cmd.Run()
	}
	if configure("") == nil {
		t.Error("NATS would start with no secret")
	}
	const likeANumber = "12e3"
	must(t, configure(likeANumber))
	options, err := server.ProcessConfigFile(filepath.Join(dir, "token.conf"))
	must(t, err)
	if options.Authorization != likeANumber {
		t.Errorf("the token is %q", options.Authorization)
	}
}
