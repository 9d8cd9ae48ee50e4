package outbox_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/outbox"
)

// draft is a message that both Go and SQL can be given.
type draft struct {
	subject, key, payload, scope, orderingKey string
	delay                                     time.Duration
	expires                                   *time.Time
	headers                                   map[string]string
	limit                                     int
}

func soundDraft() draft { return draft{subject: "tasks.a", key: "k", payload: "{}", limit: 1 << 20} }

func (d draft) inGo(ctx context.Context, tx pgx.Tx) error {
	box, err := outbox.New(outbox.Config{Name: "sql", MaxPayload: d.limit})
	if err != nil {
		return err
	}
	options := []outbox.Option{outbox.Delay(d.delay), outbox.OrderingKey(d.orderingKey)}
	if d.expires != nil {
		options = append(options, outbox.Expires(*d.expires))
	}
	for name, value := range d.headers {
		options = append(options, outbox.Header(name, value))
	}
	return box.Enqueue(semel.WithScope(ctx, d.scope), tx, d.subject, d.key, []byte(d.payload), options...)
}

func (d draft) inSQL(ctx context.Context, tx pgx.Tx) error {
	_, err := tx.Exec(ctx, `SELECT semel.enqueue($1, $2, $3, scope => $4, ordering_key => $5, delay => $6, expires => $7, headers => $8, max_payload => $9)`,
		d.subject, d.key, d.payload, d.scope, d.orderingKey, d.delay, d.expires, d.headers, d.limit)
	return err
}

// rowOf returns every column of the row that enqueue adds, but for its id and the time of day, or "" if it refuses.
func rowOf(t *testing.T, env *testenv.Env, enqueue func(context.Context, pgx.Tx) error) (row string, refusal error) {
	tx, err := env.Pool.Begin(t.Context())
	testenv.Must(t, err)
	defer tx.Rollback(t.Context())
	if err := enqueue(t.Context(), tx); err != nil {
		if pg, ok := errors.AsType[*pgconn.PgError](err); ok && pg.Code != "22023" {
			t.Fatalf("%v, which is no refusal", err)
		}
		return "", err
	}
	testenv.Must(t, tx.QueryRow(t.Context(), `SELECT (to_jsonb(o) - '{id,seq,created_at,not_before,due_at}'::text[])::text ||
		round(extract(epoch FROM not_before - now()) / 3600) || ' ' || round(extract(epoch FROM due_at - now()) / 3600) FROM semel.relay_outbox o`).Scan(&row))
	return row, nil
}

// oddRunes has every character that Go's checks single out, and those beside them.
func oddRunes() (odd []rune) {
	special := func(r rune) bool {
		return unicode.IsSpace(r) || unicode.IsControl(r) || unicode.In(r, unicode.Bidi_Control, unicode.Zl, unicode.Zp)
	}
	for r := rune(1); r <= unicode.MaxRune; r++ { // Postgres has no NUL in a text.
		if r < 0x80 && !unicode.IsLetter(r) && !unicode.IsDigit(r) || special(r-1) || special(r) || special(r+1) {
			odd = append(odd, r)
		}
	}
	return append(odd, 'é', 'İ', 'K', '\ufffd', '\ufeff', '😀')
}

func generatedDrafts() (all []draft) {
	r := rand.New(rand.NewPCG(30, 2027))
	pick := func(options ...string) string { return options[r.IntN(len(options))] }
	add := func(change func(*draft)) {
		d := soundDraft()
		change(&d)
		all = append(all, d)
	}
	places := []func(*draft, string){
		func(d *draft, s string) { d.subject = s },
		func(d *draft, s string) { d.key = s },
		func(d *draft, s string) { d.scope = s },
		func(d *draft, s string) { d.orderingKey = s },
		func(d *draft, s string) { d.headers = map[string]string{s: "v"} },
		func(d *draft, s string) { d.headers = map[string]string{"Note": s} },
	}
	for _, put := range places {
		for _, odd := range oddRunes() {
			add(func(d *draft) { put(d, fmt.Sprintf(pick("%c", "a%c", "%ca", "a%cb"), odd)) })
		}
		for _, s := range []string{"", " ", " a", "a\u00a0", "\u3000\u2003", `"a\"`, strings.Repeat("é", 128), strings.Repeat("é", 513)} {
			add(func(d *draft) { put(d, s) })
		}
		for _, length := range []int{127, 128, 255, 256, 1024, 1025, 16384, 65535 - 384 - 20 - 8, 65535 - 384 - 20 - 7} {
			add(func(d *draft) { put(d, strings.Repeat("x", length)) })
		}
	}
	for range 200 {
		add(func(d *draft) {
			token := func() string { return pick("a", "b", "tasks", "é", "a*", ">b", "*", ">", "", "$JS", "a$") }
			d.subject = pick(token(), token()+"."+token(), "a."+token()+".b", "a.b", "a.b", "a.b")
			d.scope, d.orderingKey, d.delay = pick("", "acme", " a "), pick("", "account-7"), time.Duration(r.IntN(4)-1)*time.Hour
			d.headers = map[string]string{}
			for range r.IntN(3) {
				d.headers[pick("A", "Z", "a", "traceparent", "Semel-Reply-To", "semel-reply-to", "Semel-Reply-Tot", "SEMEL-Hop", "Nats-TTL", "Natsy", "STATUS", "Statuses",
					"idempotency-KEY")] = pick("", "v", "two words")
			}
			if r.IntN(2) == 0 {
				d.expires = new(time.Unix(r.Int64N(1<<32)/10*10, int64(r.IntN(3)*r.IntN(400))*1_001_000))
			}
			d.payload, d.limit = pick("", "not JSON", `"é\u0000"`, strings.Repeat("é", 20+r.IntN(20))), 440+r.IntN(200)
		})
	}
	for _, size := range []int{1<<20 - 384 - 20, 1<<20 - 384 - 19} {
		add(func(d *draft) { d.payload = strings.Repeat("x", size) })
	}
	return all
}

func TestTheSQLFunctionRefusesAndWritesWhatGoDoes(t *testing.T) {
	t.Parallel()
	env := testenv.NewMigrated(t)
	drafts, refused := generatedDrafts(), 0
	for _, d := range drafts {
		want, goSaid := rowOf(t, env, d.inGo)
		got, sqlSaid := rowOf(t, env, d.inSQL)
		if got != want {
			t.Fatalf("%.500q\nGo:  %v %.900s\nSQL: %v %.900s", fmt.Sprintf("%+v", d), goSaid, want, sqlSaid, got)
		}
		if want == "" {
			refused++
		}
	}
	if refused < len(drafts)/5 || refused > len(drafts)*4/5 {
		t.Errorf("%d of %d were refused", refused, len(drafts))
	}
}

func TestTheSQLFunctionRefusesWhatOnlySQLCanSay(t *testing.T) {
	t.Parallel()
	env := testenv.NewMigrated(t)
	for arguments, cause := range map[string]string{
		`NULL, 'k', '{}'`:                                       "the subject is NULL",
		`'a', NULL, '{}'`:                                       "the key is NULL",
		`'a', 'k', NULL`:                                        "the payload is NULL",
		`'a', 'k', '{}', scope => NULL`:                         "the scope is NULL",
		`'a', 'k', '{}', expires => 'infinity'`:                 "years 1 to 9999",
		`'a', 'k', '{}', headers => '[]'`:                       "not a JSON object",
		`'a', 'k', '{}', headers => '{"A":null}'`:               "not a JSON string",
		`'a', 'k', '{}', headers => '{"semel-expires":"soon"}'`: "the argument expires",
		`'a', repeat('k', 20000000), '{}'`:                      "the limit is 255",
		`'a', 'k', repeat('x', 1048576)`:                        "the limit is 1048576",
	} {
		if _, err := env.Pool.Exec(t.Context(), `SELECT semel.enqueue(`+arguments+`)`); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("enqueue(%s) should say %q: %v", arguments, cause, err)
		}
	}
}

func TestATriggerAddsATaskIfItsTransactionCommits(t *testing.T) {
	t.Parallel()
	env := testenv.NewMigrated(t)
	env.Stream("TASKS", "tasks.>")
	env.Exec(`CREATE TABLE signups (id int, tenant text); CREATE TABLE welcomes (id int, tenant text);
		CREATE FUNCTION welcome() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
			PERFORM semel.enqueue('tasks.welcome', 'welcome-' || NEW.id, to_json(NEW)::text, scope => NEW.tenant);
			RETURN NULL;
		END $$;
		CREATE TRIGGER welcome AFTER INSERT ON signups FOR EACH ROW EXECUTE FUNCTION welcome()`)
	env.Exec(`BEGIN; INSERT INTO signups VALUES (1, 'acme'); ROLLBACK`)
	env.Exec(`INSERT INTO signups VALUES (2, 'acme'), (2, 'acme'), (2, 'other')`)
	env.Exec(`SELECT semel.enqueue('tasks.welcome', 'late', '{"id":3}', expires => now() - interval '1 s')`)

	w, err := consumer.New(consumer.Config{Pool: env.Pool, JetStream: env.JS, Stream: "TASKS", Name: "mail", Logger: testenv.Logger(t)})
	testenv.Must(t, err)
	consumer.Handle(w, "tasks.welcome", func(ctx context.Context, tx pgx.Tx, task *consumer.Task[struct{ ID int }]) (int, error) {
		_, err := tx.Exec(ctx, `INSERT INTO welcomes VALUES ($1, $2)`, task.Data.ID, task.Scope)
		return 0, err
	})
	ended := make(chan error, 1)
	go func() { ended <- w.Run(t.Context()) }()
	t.Cleanup(func() { testenv.Must(t, <-ended) })
	testenv.Eventually(t, "four messages to be dealt with", func() bool {
		return env.Count(`SELECT count(*) + coalesce(sum(duplicates), 0) FROM semel.task_keys WHERE finished_at IS NOT NULL`) == 4
	})
	if got := testenv.Value[string](env, `SELECT string_agg(id || tenant, ' ' ORDER BY tenant) FROM welcomes`); got != "2acme 2other" {
		t.Errorf("welcomed %s", got)
	}
}

func TestTheSQLFunctionMakesItsTransactionDurable(t *testing.T) {
	t.Parallel()
	env := testenv.NewMigrated(t)
	testenv.Must(t, pgx.BeginFunc(t.Context(), env.Pool, func(tx pgx.Tx) error {
		var setting string
		_, err := tx.Exec(t.Context(), `SET LOCAL synchronous_commit = off; SELECT semel.enqueue('tasks.a', 'k', '{}')`)
		if err = errors.Join(err, tx.QueryRow(t.Context(), `SHOW synchronous_commit`).Scan(&setting)); setting != "on" {
			t.Errorf("synchronous_commit is %s", setting)
		}
		return err
	}))
}
