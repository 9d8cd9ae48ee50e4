package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/text/encoding/unicode"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
)

func submitEnv(t *testing.T) *testenv.Env {
	env := testenv.New(t)
	env.Stream("TASKS", "tasks.>")
	return env
}

// submitRequire compares the stream with lines of "subject scope/key payload".
func submitRequire(t *testing.T, env *testenv.Env, want ...string) {
	t.Helper()
	var got []string
	for _, msg := range env.Messages("TASKS") {
		id, err := semel.FromHeader(msg.Header)
		devMust(t, err)
		got = append(got, fmt.Sprintf("%s %s/%s %s", msg.Subject, id.Scope, id.Key, msg.Data))
	}
	if !slices.Equal(got, want) {
		t.Errorf("the stream holds\n%q, want\n%q", got, want)
	}
}

func TestSubmitSendsOneTask(t *testing.T) {
	t.Parallel()
	env := submitEnv(t)
	devRun(t.Context(), env, "", "submit", "tasks.a", `{"n":1}`, "--key", "k", "--scope", "acme").require(t, 0, "with key k.")
	devRun(t.Context(), env, "\ufeff[2]\r\n", "submit", "tasks.b", "-", "--key", "l").require(t, 0)
	devRun(t.Context(), env, "\x00 \n", "submit", "tasks.c", "-", "--key", "m", "--raw").require(t, 0)
	random := devRun(t.Context(), env, "", "submit", "tasks.d", "4")
	key := strings.TrimSuffix(strings.TrimPrefix(random.stdout, "Submitted 1 task, with key "), ".\n")

	devRun(t.Context(), env, "", "submit", "tasks.a", `{"n":`).require(t, 1, "JSON ends too early", "--raw")
	devRun(t.Context(), env, "", "submit", "tasks.a", `1`, "--key", "").require(t, 1, "no idempotency key")
	devRun(t.Context(), env, "", "submit", "tasks.*", `1`).require(t, 1, "wildcard")
	devRun(t.Context(), env, "", "submit", "other.a", `1`).require(t, 1, "no stream takes the subject other.a")
	devRun(t.Context(), env, "", "submit", "tasks.a").require(t, exitUsage, "give a subject and a payload")
	devRun(t.Context(), env, "", "submit", "--file", "-", "--wait").require(t, exitUsage)
	submitRequire(t, env, `tasks.a acme/k {"n":1}`, `tasks.b /l [2]`, "tasks.c /m \x00 \n", "tasks.d /"+key+" 4")
}

func TestSubmitRefusesATaskThatAnInterestStreamWouldDrop(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	env.StreamWith(jetstream.StreamConfig{Name: "TASKS", Subjects: []string{"tasks.>"}, Retention: jetstream.InterestPolicy})
	devRun(t.Context(), env, "", "submit", "tasks.a", "1").require(t, 1, "no consumer for tasks.a")

	_, err := env.JS.CreateConsumer(t.Context(), "TASKS", jetstream.ConsumerConfig{Durable: "a", FilterSubject: "tasks.a"})
	devMust(t, err)
	file := `{"key":"k","payload":1}` + "\n" + `{"subject":"tasks.b","key":"l","payload":2}`
	devRun(t.Context(), env, file, "submit", "tasks.a", "--file", "-").require(t, 1, "nothing was sent", "line 2", "no consumer for tasks.b")
	devRun(t.Context(), env, "", "submit", "tasks.a", "3", "--key", "m").require(t, 0)
	submitRequire(t, env, "tasks.a /m 3")
}

func TestSubmitSetsAnExpiry(t *testing.T) {
	t.Parallel()
	env := submitEnv(t)
	devRun(t.Context(), env, "", "submit", "tasks.a", "1", "--expires", "2030-01-31T18:00:00+01:00").require(t, 0)
	devRun(t.Context(), env, `{"key":"k","payload":1}`, "submit", "tasks.a", "--file", "-", "--expires", "1h").require(t, 0)
	for _, bad := range []string{"", "soon", "-5m", "2030-01-31"} {
		devRun(t.Context(), env, "", "submit", "tasks.a", "1", "--expires="+bad).require(t, exitUsage, "RFC 3339")
	}
	sent := env.Messages("TASKS")
	inAnHour, err := time.Parse(time.RFC3339, sent[1].Header.Get(semel.HeaderExpires))
	devMust(t, err)
	if got := sent[0].Header.Get(semel.HeaderExpires); len(sent) != 2 || got != "2030-01-31T17:00:00Z" || time.Until(inAnHour).Round(time.Hour) != time.Hour {
		t.Errorf("%d tasks were sent, which expire at %s and %s", len(sent), got, inAnHour)
	}
}

func TestSubmitWaitsForTheFirstResult(t *testing.T) {
	t.Parallel()
	env := submitEnv(t)
	devRun(t.Context(), env, "", "submit", "tasks.nobody", "1", "--key", "n", "--wait", "--timeout", "2s").require(t, 1, `again with --key "n"`)

	devRun(t.Context(), env, "", "migrate").require(t, 0)
	env.Exec(`CREATE SEQUENCE runs`)
	w, err := consumer.New(consumer.Config{Pool: env.Pool, JetStream: env.JS, Stream: "TASKS", Name: "counter", Logger: testenv.Logger(t)})
	devMust(t, err)
	consumer.Handle(w, "tasks.count", func(ctx context.Context, tx pgx.Tx, _ *consumer.Task[int]) (n int, err error) {
		err = tx.QueryRow(ctx, `SELECT nextval('runs')`).Scan(&n)
		return n, err
	})
	ctx, stop := context.WithCancel(t.Context())
	ended := make(chan error, 1)
	go func() { ended <- w.Run(ctx) }()
	for _, c := range [][2]string{{"a", "1\n"}, {"b", "2\n"}, {"a", "1\n"}} {
		if got := devRun(ctx, env, "", "submit", "tasks.count", "0", "--key", c[0], "--wait"); got != (devOutcome{stdout: c[1]}) {
			t.Errorf("key %s gave %+v, want %q", c[0], got, c[1])
		}
	}
	devRun(ctx, env, "", "submit", "tasks.count", "7", "--key", "a", "--wait").require(t, 1, "other content")
	devRun(ctx, env, "", "submit", "tasks.count", `"text"`, "--key", "c", "--wait").require(t, 1, "parked")
	stop()
	devMust(t, testenv.Receive(t, "the worker to stop", ended))
}

func TestSubmitReadsAFileHoweverItWasSaved(t *testing.T) {
	t.Parallel()
	const one, two = `{"key":"é","payload":{"n":1.0}}`, `{"payload":null, "scope":"b", "subject":"tasks.b", "key":12345678901234567890}`
	utf16 := func(order unicode.Endianness) string {
		encoded, err := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(one + "\r\n" + two + "\r\n")
		devMust(t, err)
		return encoded
	}
	env := submitEnv(t)
	var want []string
	for _, content := range []string{
		one + "\n" + two + "\n", one + "\n" + two, one + "\r\n" + two + "\r\n", one + "\r" + two + "\r",
		"\n  " + one + "\t\n \n" + two + "\n\n", "\ufeff" + one + "\n\ufeff" + two, utf16(unicode.LittleEndian), utf16(unicode.BigEndian),
	} {
		path := filepath.Join(t.TempDir(), "tasks.jsonl")
		devMust(t, os.WriteFile(path, []byte(content), 0o600))
		devRun(t.Context(), env, "", "submit", "tasks.a", "--scope", "a", "--file", path).require(t, 0, "Submitted 2 tasks.")
		want = append(want, `tasks.a a/é {"n":1.0}`, `tasks.b b/12345678901234567890 null`)
	}
	devRun(t.Context(), env, `{"id":"x","key":2}`, "submit", "tasks.c", "--file", "-", "--key-field", "id").require(t, 0, "Submitted 1 task.")
	submitRequire(t, env, append(want, `tasks.c /x {"id":"x","key":2}`)...)
}

func TestSubmitSendsNothingOfAFileWithABadLine(t *testing.T) {
	t.Parallel()
	env := submitEnv(t)
	env.StreamWith(jetstream.StreamConfig{Name: "SMALL", Subjects: []string{"small"}, MaxMsgSize: 1000})
	submit := func(content string) devOutcome {
		return devRun(t.Context(), env, content, "submit", "tasks.a", "--file", "-")
	}
	const good = `{"key":"k","payload":1}` + "\r\n"
	for line, cause := range map[string]string{
		`{"key":"a","payload":`:                                      "JSON ends too early",
		`{"key":"a","payload":1} {}`:                                 "JSON",
		`{"key":"a","key":"b","payload":1}`:                          `"key" is given twice`,
		"{\"key\":\"\xe9\",\"payload\":1}":                           "JSON is not valid UTF-8",
		`{"payload":1}`:                                              `no "key"`,
		`{"key":"a"}`:                                                `no "payload"`,
		`{"key":1e3,"payload":1}`:                                    `"key" is 1e3`,
		`{"key":null,"payload":1}`:                                   `"key" is null`,
		`{"key":"a\u0000","payload":1}`:                              "invalid idempotency key",
		`{"key":"a","tenant":"t","payload":1}`:                       `unknown member "tenant"`,
		`{"key":"a","subject":"other","payload":1}`:                  "no stream takes the subject other",
		`{"key":"a","scope":"t ","payload":1}`:                       `"scope" is "t "; remove the white space`,
		`null`:                                                       "not a JSON object",
		`{"key":"a","payload":` + strings.Repeat("[", 1<<20):         "JSON",
		`{"key":"a","payload":"` + strings.Repeat("x", 1<<20) + `"}`: "the task needs",
		`{"key":"a","subject":"small","payload":"` + strings.Repeat("x", 999) + `"}`: "the task needs",
	} {
		submit(good+"\r\n"+line+"\r\n"+good).require(t, 1, "nothing was sent", "line 3: "+cause)
	}
	submit(strings.Repeat("x\n", 100)).require(t, 1, "line 1:", "line 10:", "later lines were not checked")
	submit("[\n"+good+"]").require(t, 1, "line 1: this is a JSON array")
	submit("\xff\xfe{\x00\x00\xd8").require(t, 1, "nothing was sent", "line 1: ")
	submit("\n").require(t, 1, "holds no task")
	submit(good+strings.Repeat(" ", maxSubmitInput)).require(t, 1, "nothing was sent", "limit of 64 MiB")
	submitRequire(t, env)
}

func TestSubmitSaysHowFarItGot(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	env.StreamWith(jetstream.StreamConfig{Name: "TASKS", Subjects: []string{"tasks.>"}, MaxMsgs: 2, Discard: jetstream.DiscardNew})
	devRun(t.Context(), env, "{\"id\":1}\n\n{\"id\":2}\n{\"id\":3}\n{\"id\":4}\n", "submit", "tasks.a", "--file", "-", "--key-field", "id").
		require(t, 1, "line 4:", "maximum messages", "Sent 2 of 4 tasks: those before line 4.")
	submitRequire(t, env, `tasks.a /1 {"id":1}`, `tasks.a /2 {"id":2}`)
}
