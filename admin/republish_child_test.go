package admin_test

import (
	"context"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
)

func TestRepublishedChildWaitsForItsConsumer(t *testing.T) {
	d := newDesk(t)
	children := jetstream.StreamConfig{Name: "CHILDREN", Subjects: []string{"children.>"}}
	d.StreamWith(children)
	w := d.worker(d.Config("parent"))
	consumer.HandleLong(w, "tasks.parent.run", func(ctx context.Context, _ *consumer.LongTask[int]) (int, error) {
		return await.Start[int](ctx, "child", "children.run", 1).Result(ctx)
	})
	defer d.Run(t.Context(), w)()
	d.submit("tasks.parent.run", "p")
	d.await(1, `SELECT count(*) FROM semel.relay_sent`)

	d.must(d.JS.DeleteStream(t.Context(), children.Name))
	children.Retention = jetstream.InterestPolicy
	d.StreamWith(children)
	d.do(admin.Request{Action: admin.Republish, Filter: admin.Filter{Stream: children.Name}}, 1, 0)
	d.await(1, `SELECT count(*) FROM semel.relay_outbox WHERE reason = 'no_listener'`)
}
