package consumer_test

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/semel/semel"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
)

type (
	price struct {
		Currency string
		cents    int
	}
	invoice struct{ Price price }
)

var lossyInvoice = invoice{price{"EUR", 500}}

func TestAValueThatWouldBeLostIsRefused(t *testing.T) {
	r := newRig(t)
	const cause = "invoice.Price.cents would be lost"
	wantError(t, consumer.Submit(r.ctx(), r.JS, placeOrder, "k", lossyInvoice), cause)
	wantEqual(t, "messages", len(r.Messages("TASKS")), 0)

	w := r.worker()
	consumer.Handle(w, placeOrder, func(_ context.Context, _ pgx.Tx, task *orderTask) (invoice, error) {
		if task.Key == "result" {
			return lossyInvoice, nil
		}
		task.Emit("billed", "events.billed", lossyInvoice)
		return invoice{}, nil
	})
	r.run(w)
	for key, reason := range map[string]string{"result": "(permanent)", "message": "(bad_message)"} {
		_, err := r.ask(key, order{ID: "o"})
		wantError(t, err, reason)
		wantError(t, err, cause)
	}
}

func TestAPayloadForAnotherTypeNeverReachesTheHandler(t *testing.T) {
	r := newRig(t)
	w := r.worker()
	consumer.Handle(w, "tasks.invoice", doNothing[invoice])
	consumer.Handle(w, "tasks.fields", doNothing[order], consumer.Fields("id", "amount"))
	r.run(each.handle(w, place))
	for i, c := range []struct{ subject, payload, cause string }{
		{placeOrder, `{"amount_cents":500}`, `it has "amount_cents", and none of the members`},
		{placeOrder, `{"id":"o","amount_cents":500}`, `it has "amount_cents" and lacks "cents"`},
		{placeOrder, `null`, "it is null"},
		{"tasks.invoice", `{"price":{"currency":"EUR","cents":500}}`, "price.cents would be lost"},
		{"tasks.fields", `{"id":"o","cents":500}`, `Fields lists "amount"`},
	} {
		_, err := consumer.SubmitAndWait[struct{}](r.ctx(), r.JS, c.subject, fmt.Sprint(i), []byte(c.payload))
		wantError(t, err, c.cause)
	}
	r.submit(placeOrder, "added and missing", []byte(`{"id":"o","colour":"red"}`))
	r.waitCount(1, `SELECT count(*) FROM orders`)

	blind := r.worker()
	consumer.Handle(blind, placeOrder, doNothing[struct{ cents int }])
	wantError(t, blind.Run(r.ctx()), "cents would be lost")
}

// protobuf is the codec that docs/effects.md shows.
type protobuf struct{}

func (protobuf) Marshal(v any) ([]byte, error) { return proto.Marshal(v.(proto.Message)) }

func (protobuf) Unmarshal(data []byte, v any) error {
	message := reflect.ValueOf(v).Elem()
	message.Set(reflect.New(message.Type().Elem()))
	return proto.Unmarshal(data, message.Interface().(proto.Message))
}

func (protobuf) Canonical(v any) ([]byte, error) {
	return protojson.MarshalOptions{UseProtoNames: true, UseEnumNumbers: true}.Marshal(v.(proto.Message))
}

func basketOf(t *testing.T, cents int) []byte {
	t.Helper()
	items := map[string]any{}
	for i := range 20 {
		items[fmt.Sprint("sku-", i)] = cents
	}
	basket, err := structpb.NewStruct(items)
	must(t, err)
	data, err := proto.Marshal(basket)
	must(t, err)
	return data
}

func TestAProtobufMessageThatIsMarshalledAnewIsADuplicate(t *testing.T) {
	r := newRig(t)
	w := r.worker()
	var runs atomic.Int32
	consumer.Handle(w, placeOrder, func(context.Context, pgx.Tx, *consumer.Task[*structpb.Struct]) (struct{}, error) {
		runs.Add(1)
		return struct{}{}, nil
	}, consumer.WithCodec(protobuf{}))
	r.run(w)
	ask := func(key string, payload []byte) error {
		_, err := consumer.SubmitAndWait[struct{}](r.ctx(), r.JS, placeOrder, key, payload)
		return err
	}
	for range 10 {
		must(t, ask("k", basketOf(t, 500)))
	}
	wantEqual(t, "runs", runs.Load(), 1)
	wantEqual(t, "another basket is a conflict", errors.Is(ask("k", basketOf(t, 900)), semel.ErrConflict), true)
	wantError(t, ask("junk", []byte{0xff}), "undecodable")
}

func TestATaskUnderWayFinishesUnderOtherOptions(t *testing.T) {
	r := newRig(t)
	before := r.worker()
	consumer.Handle(before, "tasks.>", func(context.Context, pgx.Tx, *consumer.Task[[]byte]) (struct{}, error) {
		return struct{}{}, semel.RetryAfter(time.Hour, errBroken)
	})
	stop := r.run(before)
	r.submit("tasks.basket", "form", basketOf(t, 500))
	r.submit("tasks.order", "fields", order{ID: "o"})
	r.waitParked("form", "retrying")
	r.waitParked("fields", "retrying")
	stop()

	r.Exec(`UPDATE semel.task_pending SET due_at = now()`)
	after := r.worker()
	consumer.Handle(after, "tasks.basket", doNothing[*structpb.Struct], consumer.WithCodec(protobuf{}))
	consumer.Handle(after, "tasks.order", doNothing[order], consumer.Fields("id", "amount"))
	r.run(after)
	r.waitCount(0, `SELECT count(*) FROM semel.task_pending`)
}

func TestSubmitAndWaitTakesNoEmptyAnswerForAResult(t *testing.T) {
	r := newRig(t)
	audit := r.worker(func(cfg *consumer.Config) { cfg.Name = "audit" })
	consumer.Handle(audit, placeOrder, doNothing[order])
	r.run(audit)
	replies, err := r.Conn.SubscribeSync("_INBOX.*")
	must(t, err)
	answer := make(chan string, 1)
	go func() {
		answer <- fmt.Sprint(consumer.SubmitAndWait[int](r.ctx(), r.JS, placeOrder, "k", order{ID: "o"}))
	}()
	testenv.Eventually(t, "the audit has answered", func() bool {
		reply, err := replies.NextMsg(testenv.Timeout)
		return err == nil && reply.Header.Get("Semel-Outcome") == "done"
	})
	billing := r.worker(alongside("audit"))
	consumer.Handle(billing, placeOrder, func(context.Context, pgx.Tx, *orderTask) (int, error) { return 500, nil })
	stop := r.run(billing)
	wantEqual(t, "the answer", testenv.Receive(t, "the answer", answer), "500 <nil>")

	stop()
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
	defer cancel()
	if got, err := consumer.SubmitAndWait[int](ctx, r.JS, placeOrder, "k", order{ID: "o"}); err == nil {
		t.Errorf("with only the audit there, got %d and no error", got)
	}
}

// salted is written otherwise each time.
type salted struct{}

func (salted) MarshalJSON() ([]byte, error) {
	return json.Marshal(map[string]string{"id": rand.Text()})
}

func TestSubmitAndWaitIsNoConflictWithItself(t *testing.T) {
	r := newRig(t)
	proxy, proxied := r.natsProxy()
	fault := proxy.DropPublishes(wirefault.Match{Marker: "Semel-Outcome", Times: 1})
	r.run(each.handle(r.worker(proxied), place))
	_, err := consumer.SubmitAndWait[receipt](r.ctx(), r.JS, placeOrder, "k", salted{})
	must(t, err)
	wantEqual(t, "lost replies", fault.Fired(), 1)
}
