package pg_test

import (
	"maps"
	"math"
	"reflect"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// inEachMode runs a test in each of pgx's query modes, on sessions whose settings are not the defaults.
func inEachMode(t *testing.T, test func(t *testing.T, db *pg.DB)) {
	t.Parallel()
	url := testenv.Database(t)
	for _, mode := range []pgx.QueryExecMode{
		pgx.QueryExecModeCacheStatement, pgx.QueryExecModeCacheDescribe, pgx.QueryExecModeDescribeExec,
		pgx.QueryExecModeExec, pgx.QueryExecModeSimpleProtocol,
	} {
		t.Run(mode.String(), func(t *testing.T) {
			config, err := pgxpool.ParseConfig(url)
			testenv.Must(t, err)
			config.ConnConfig.DefaultQueryExecMode = mode
			maps.Copy(config.ConnConfig.RuntimeParams, map[string]string{
				"DateStyle": "German", "IntervalStyle": "iso_8601", "bytea_output": "escape", "array_nulls": "off",
			})
			pool, err := pgxpool.NewWithConfig(t.Context(), config)
			testenv.Must(t, err)
			defer pool.Close()
			db, err := pg.New(pool, "")
			testenv.Must(t, err)
			test(t, db)
		})
	}
}

type row struct {
	Text   string
	Bytes  []byte
	Bool   bool
	Int    int
	Bigint int64
	ID     pg.ID
	Time   time.Time
}

func TestBulkCarriesEveryTypeOfColumn(t *testing.T) {
	echo := pg.NewBulk(`SELECT r.*, $1::text || (SELECT * FROM later), id IS NULL AND at IS NULL FROM {rows}`,
		pg.Text("text", func(r row) string { return r.Text }),
		pg.Bytes("bytes", func(r row) []byte { return r.Bytes }),
		pg.Bool("bool", func(r row) bool { return r.Bool }),
		pg.Int("int", func(r row) int { return r.Int }),
		pg.Bigint("bigint", func(r row) int64 { return r.Bigint }),
		pg.UUID("id", func(r row) pg.ID { return r.ID }),
		pg.Time("at", func(r row) time.Time { return r.Time })).After(`WITH later AS (SELECT $2::text)`)
	full := row{`{"é', $1\}`, []byte{0, '\\', 0xff}, true, math.MinInt32, math.MaxInt64, pg.NewToken(), time.Date(2027, 3, 4, 5, 6, 7, 8000, time.UTC)}
	empty := row{Text: "NULL", Bytes: []byte{}}
	inEachMode(t, func(t *testing.T, db *pg.DB) {
		for _, want := range [][]row{nil, {full}, {empty}, {{}}, {full, {}, empty}} {
			var got []row
			testenv.Must(t, db.Do(t.Context(), func(b *pg.Batch) {
				pg.Each(echo.Queue(b, want, "first ", "second"), func(rows pgx.Rows) error {
					var r row
					var own string
					var null bool
					err := rows.Scan(&r.Text, &r.Bytes, &r.Bool, &r.Int, &r.Bigint, &r.ID, pg.NullTime(&r.Time), &own, &null)
					if own != "first second" || null != r.ID.IsZero() {
						t.Errorf("the statement's parameters are %q, and NULL is %v for %v", own, null, r)
					}
					r.Time = r.Time.UTC()
					got = append(got, r)
					return err
				})
			}))
			if !reflect.DeepEqual(got, want) {
				t.Errorf("got %#v, want %#v", got, want)
			}
		}
	})
}

func TestGuestLeavesTheSettingsAsTheyWere(t *testing.T) {
	inEachMode(t, func(t *testing.T, db *pg.DB) {
		ctx := t.Context()
		tx, err := db.Pool().Begin(ctx)
		testenv.Must(t, err)
		defer tx.Rollback(ctx)
		_, err = tx.Exec(ctx, `SET LOCAL enable_bitmapscan = off; SET LOCAL jit = on; SET LOCAL plan_cache_mode = force_custom_plan`)
		testenv.Must(t, err)
		settings := func() (all string) {
			testenv.Must(t, tx.QueryRow(ctx, `SELECT string_agg(name || '=' || setting, ' ' ORDER BY name) FROM pg_settings`).Scan(&all))
			return all
		}
		before, seqscan := settings(), ""
		testenv.Must(t, db.Guest(tx).Send(ctx, func(b *pg.Batch) {
			b.Queue(`SELECT current_setting($1::text)`, "enable_seqscan").QueryRow(func(row pgx.Row) error { return row.Scan(&seqscan) })
		}))
		if seqscan != "off" {
			t.Errorf("a guest's statement ran with enable_seqscan %s", seqscan)
		}
		if after := settings(); after != before {
			t.Errorf("the settings were\n%s\nand are\n%s", before, after)
		}
	})
}

func TestCursorFindsWhatFallsDueBehindItWhenItRewinds(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	env.Exec(`CREATE SCHEMA semel; CREATE TABLE semel.jobs (due_at timestamptz); CREATE INDEX jobs_by_due ON semel.jobs (due_at)`)
	var cursor pg.Cursor
	look := func(lease time.Duration) (wentBack bool) {
		move := cursor.Move()
		testenv.Must(t, env.DB().Do(t.Context(), func(b *pg.Batch) {
			b.Queue(`SELECT `+pg.CursorColumns("jobs_by_due", `FROM {schema}.jobs WHERE true`, "$1"), move.Arg()).
				QueryRow(func(row pgx.Row) error { return row.Scan(move.Targets()...) })
		}))
		return move.End(lease)
	}
	add := func(age string) time.Time {
		return testenv.Value[time.Time](env, `INSERT INTO semel.jobs VALUES (now() - $1::text::interval) RETURNING due_at`, age)
	}

	if oldest := add("1 hour"); look(0) || !cursor.From().Equal(oldest) {
		t.Fatalf("the cursor is at %v, want the oldest row at %v", cursor.From(), oldest)
	}
	if late := add("2 hours"); !look(0) || !cursor.From().Equal(late) {
		t.Fatalf("after a cheap rewind the cursor is at %v, want it back at %v", cursor.From(), late)
	}

	// Rows that are gone make a rewind dear, so the cursor rests for seconds.
	env.Exec(`INSERT INTO semel.jobs SELECT now() - interval '1 day' FROM generate_series(1, 30000); DELETE FROM semel.jobs`)
	look(time.Minute)
	add("3 hours")
	if look(time.Minute) || time.Since(cursor.From()) > time.Minute {
		t.Errorf("the cursor has gone back to %v at once after a dear rewind", cursor.From())
	}
}
