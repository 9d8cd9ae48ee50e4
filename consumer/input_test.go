package consumer_test

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestBadInputIsKeptWholeWithItsCauseAndBlocksNothing(t *testing.T) {
	const clean = `{"id":"bad"}`
	cases := []struct {
		header              nats.Header
		data, reason, cause string
	}{
		{nil, clean, "no_key", "neither Idempotency-Key nor Nats-Msg-Id"},
		{nil, clean, "no_key", "neither"},
		{nats.Header{"Status": {"404"}}, "", "no_key", "neither"},
		{nats.Header{"Status": {"409"}, "Description": {"Consumer Deleted"}, semel.HeaderKey: {"status"}}, "", "undecodable", "decode"},
		{keyed(""), clean, "invalid_key", "empty"},
		{keyed(`"  "`), clean, "invalid_key", "blank"},
		{keyed(`"open`), clean, "invalid_key", "closing quote"},
		{keyed(strings.Repeat("k", 256)), clean, "invalid_key", "limit is 255"},
		{keyed("a\x00b"), clean, "invalid_key", "control character"},
		{keyed("a\xffb"), clean, "invalid_key", "UTF-8"},
		{nats.Header{semel.HeaderKey: {"a", "b"}}, clean, "invalid_key", "twice"},
		{nats.Header{semel.HeaderKey: {"a"}, semel.HeaderScope: {"\x00"}}, clean, "invalid_key", "Semel-Scope"},
		{nats.Header{semel.HeaderScope: {"\xff"}}, clean, "no_key", "neither"},
		{nats.Header{jetstream.MsgIDHeader: {"a\x00b"}}, clean, "invalid_key", "control character"},
		{keyed("cut"), `{"id":`, "undecodable", "JSON"},
		{keyed("trailing"), clean + clean, "undecodable", "JSON"},
		{keyed("type"), `{"id":7}`, "undecodable", "order.id"},
		{keyed("binary"), "\x00\xff\x00", "undecodable", "JSON"},
		{keyed("deep"), `{"x":` + strings.Repeat("[", 500_000), "undecodable", "more than 100 levels"},
		{keyed("NUL"), `{"id":"a\u0000b"}`, "permanent", "0x00"},
	}
	inModes(t, func(t *testing.T, r *rig, m mode) {
		for i, c := range cases {
			r.publish(placeOrder, c.header, c.data)
			r.order(fmt.Sprint("o", i))
		}
		r.run(m.handle(r.worker(), place))
		r.wantOnce(len(cases))
		r.wantCount(len(cases), `SELECT count(*) FROM semel.task_pending WHERE state = 'dead'`)
		for i, c := range cases {
			var p parked
			var envelope []byte
			must(t, r.Pool.QueryRow(t.Context(), `SELECT reason, error, payload, envelope FROM semel.task_pending WHERE stream_seq = $1`, 2*i+1).
				Scan(&p.Reason, &p.Error, &p.Payload, &envelope))
			if p.Reason != c.reason || !strings.Contains(p.Error, c.cause) || string(p.Payload) != c.data {
				t.Errorf("%q %.20q: got %s (%s) with %.20q, want %s (%s)", c.header, c.data, p.Reason, p.Error, p.Payload, c.reason, c.cause)
			}
			for name, values := range c.header {
				if !strings.Contains(string(envelope), name) || !strings.Contains(string(envelope), values[0]) {
					t.Errorf("%q: the header %s was not kept", c.header, name)
				}
			}
		}
	})
}

// The Go client would not send these, but others do.
func TestOddSubjectsAndHeaderBlocksBlockNothing(t *testing.T) {
	r := newRig(t)
	conn, err := net.Dial("tcp", r.NATS.Addr())
	must(t, err)
	defer conn.Close()
	frames := "CONNECT {\"verbose\":false,\"headers\":true}\r\n"
	messages := [][2]string{
		{"tasks.\xff\x00", "NATS/1.0\r\nIdempotency-Key: a\r\n\r\n"},
		{"tasks.x", "NATS/1.0 503\r\nIdempotency-Key: b\r\n\r\n"},
		{"tasks.x", "NATS/1.0 1\r\n\r\n"},
		{"tasks.x", "NATS/1.0\r\nno colon\r\n\r\n"},
		{"tasks.x", "nonsense\r\n\r\n"},
	}
	for _, m := range messages {
		frames += fmt.Sprintf("HPUB %s %d %d\r\n%s1\r\n", m[0], len(m[1]), len(m[1])+1, m[1])
	}
	_, err = io.WriteString(conn, frames)
	must(t, err)

	w := r.worker(attemptsOf(2))
	consumer.Handle(w, "tasks.*", func(context.Context, pgx.Tx, *consumer.Task[int]) (int, error) { return 0, errBroken })
	r.run(each.handle(w, place))
	r.waitCount(len(messages), `SELECT count(*) FROM semel.task_pending WHERE state = 'dead' AND payload = '1'`)
	r.wantCount(2, `SELECT count(*) FROM semel.task_pending WHERE attempts = 2`)
	r.order("o")
	r.wantOnce(1)
}

func TestOrdinaryDifferencesMakeTheSameTask(t *testing.T) {
	spellings := []struct {
		header nats.Header
		data   string
	}{
		{keyed("k"), `{"id":"o","cents":100}`},
		{nats.Header{"idempotency-key": {"k"}}, `{"cents":100,"id":"o"}`},
		{nats.Header{"IDEMPOTENCY-KEY": {`"k"`}}, "\ufeff{\r\n  \"id\": \"o\",\r\n  \"cents\": 100\r\n}\r\n"},
		{nats.Header{jetstream.MsgIDHeader: {"k"}}, `{"id":"\u006f","cents":100.0}`},
		{nats.Header{semel.HeaderKey: {"k"}, jetstream.MsgIDHeader: {"other"}}, `{"id":"o","cents":1e2}`},
	}
	inModes(t, func(t *testing.T, r *rig, m mode) {
		// Each spelling comes first in a scope of its own, and all come together in one more.
		for i, s := range spellings {
			for _, scope := range []string{fmt.Sprint(i), "all"} {
				header := nats.Header{"semel-scope": {scope}}
				for name, values := range s.header {
					header[name] = values
				}
				if scope != "all" || header.Get(jetstream.MsgIDHeader) == "" { // The broker would drop a repeated id.
					r.publish(placeOrder, header, s.data)
				}
			}
		}
		r.publish(placeOrder, keyed("K"), `{"id":"o","cents":100,"unknown":[{}]}`)
		r.run(m.handle(r.worker(), placeThen(func(_ context.Context, _ pgx.Tx, task *orderTask) error {
			wantEqual(t, "the order", task.Data, order{ID: "o", Cents: 100})
			return nil
		})))
		r.wantOnce(len(spellings) + 2)
		r.wantCount(0, `SELECT count(*) FROM semel.task_pending`)
		r.wantCount(1, `SELECT count(DISTINCT fingerprint) FROM semel.task_keys WHERE key = 'k'`)
	})
}

func TestKeysThatDifferInCaseAreTwoTasks(t *testing.T) {
	r := newRig(t)
	r.order("key", "KEY", "'); DROP TABLE orders; --", strings.Repeat("k", semel.MaxKeyLength))
	r.run(each.handle(r.worker(), place))
	r.wantOnce(4)
}

func TestFieldsSayWhatMakesTheSameTask(t *testing.T) {
	r := newRig(t)
	r.run(each.handle(r.worker(), place, consumer.Fields("cents")))
	for _, id := range []string{"first", "reworded"} {
		got, err := r.ask("k", order{ID: id, Cents: 5})
		must(t, err)
		wantEqual(t, "result", got.ID, "first")
	}
	if _, err := r.ask("k", order{ID: "first", Cents: 6}); !errors.Is(err, semel.ErrConflict) {
		t.Errorf("got %v, want a conflict", err)
	}
}

func TestKeyFunctionTakesThePlaceOfTheHeaders(t *testing.T) {
	r := newRig(t)
	r.publish(placeOrder, nil, `{"id":"o"}`)
	r.publish(placeOrder, keyed(`"broken`), `{"id":"o"}`)
	for _, data := range []string{"fails", "panics", "empty", "\x00"} {
		r.publish(placeOrder, keyed("unused"), data)
	}
	r.run(each.handle(r.worker(func(cfg *consumer.Config) {
		cfg.Key = func(m consumer.Message) (string, error) {
			switch string(m.Payload) {
			case "fails":
				return "", errBroken
			case "panics":
				panic("boom")
			case "empty":
				return "", nil
			}
			return string(m.Payload), nil
		}
	}), place))
	r.wantOnce(1)
	wantEqual(t, "reasons", testenv.Value[string](r.Env, `SELECT string_agg(reason, ' ' ORDER BY stream_seq) FROM semel.task_pending`),
		"no_key no_key no_key invalid_key")
	r.wantCount(2, `SELECT count(*) FROM semel.task_pending WHERE error ~ 'Config.Key: (out of stock|panic: boom)'`)
}

func TestRecreatedStreamsTasksAllRunThoughSequencesRepeat(t *testing.T) {
	r := newRig(t)
	r.run(each.handle(r.worker(func(cfg *consumer.Config) { cfg.Key = consumer.PositionKey }), place))
	for round := 1; round <= 2; round++ {
		must(t, r.JS.DeleteStream(r.ctx(), "EVENTS"))
		r.Stream("EVENTS", "events.>")
		for i := range 10 {
			r.publish(placeOrder, nil, fmt.Sprintf(`{"id":"%d.%d"}`, round, i))
		}
		r.publish(placeOrder, nats.Header{semel.HeaderScope: {"\x00"}}, `{}`)
		r.waitIdle()
		r.wantCount(10*round, `SELECT count(DISTINCT id) FROM orders`)
		r.wantCount(round, `SELECT count(*) FROM semel.task_pending WHERE stream_seq = 11`)
		must(t, r.JS.DeleteStream(r.ctx(), "TASKS"))
		r.Stream("TASKS", "tasks.>")
	}
}

type hexCodec struct{}

func (hexCodec) Marshal(v any) ([]byte, error) { return hex.AppendEncode(nil, []byte(v.(string))), nil }

func (hexCodec) Unmarshal(data []byte, v any) error {
	decoded, err := hex.AppendDecode(nil, data)
	*v.(*string) = string(decoded)
	return err
}

func TestCodecsAndRawBytes(t *testing.T) {
	r := newRig(t)
	w := r.worker()
	consumer.Handle(w, "tasks.raw", func(_ context.Context, _ pgx.Tx, task *consumer.Task[[]byte]) ([]byte, error) {
		return append(task.Data, 0), nil
	})
	consumer.Handle(w, "tasks.hex", func(_ context.Context, _ pgx.Tx, task *consumer.Task[string]) (string, error) {
		task.Emit("seen", "events.hex", task.Data)
		return task.Data + "!", nil
	}, consumer.WithCodec(hexCodec{}))
	consumer.Handle(w, "tasks.empty", doNothing[struct{}])
	r.run(w)
	ask := func(subject, payload string) (string, error) {
		got, err := consumer.SubmitAndWait[[]byte](r.ctx(), r.JS, subject, subject+hex.EncodeToString([]byte(payload)), []byte(payload))
		return string(got), err
	}
	for _, c := range [][3]string{{"tasks.raw", "\x00{\xff", "\x00{\xff\x00"}, {"tasks.raw", "", "\x00"}, {"tasks.hex", "6f6b", "6f6b21"}, {"tasks.empty", "", ""}} {
		got, err := ask(c[0], c[1])
		must(t, err)
		wantEqual(t, c[0], got, c[2])
	}
	_, err := ask("tasks.hex", "zz")
	wantError(t, err, "undecodable")
	r.waitIdle()
	wantEqual(t, "the event", string(r.Messages("EVENTS")[0].Data), "6f6b")
}

func TestMostSpecificHandlerGetsTheTask(t *testing.T) {
	r := newRig(t)
	w := r.worker()
	for _, pattern := range []string{"tasks.>", "tasks.a.*", "tasks.a.b"} {
		consumer.Handle(w, pattern, func(_ context.Context, _ pgx.Tx, task *consumer.Task[int]) (string, error) {
			if task.Attempt == 1 { // A due row is routed as well.
				return "", errBroken
			}
			return pattern, nil
		})
	}
	r.run(w)
	for subject, want := range map[string]string{"tasks.a.b": "tasks.a.b", "tasks.a.(c+": "tasks.a.*", "tasks.a.b.c": "tasks.>"} {
		got, err := consumer.SubmitAndWait[string](r.ctx(), r.JS, subject, subject, 1)
		must(t, err)
		wantEqual(t, subject, got, want)
	}
}

func TestEventThatNoStreamTakesIsVisibleAndBlocksNothing(t *testing.T) {
	r := newRig(t)
	r.order("lost", "o")
	r.run(each.handle(r.worker(), placeThen(only("lost", emitting("more", "nowhere.at.all", []byte("kept"))))))
	r.waitCount(1, `SELECT count(*) FROM semel.relay_outbox WHERE reason = 'no_stream' AND payload = 'kept'`)
	r.waitCount(2, `SELECT count(*) FROM semel.relay_sent`)
}
