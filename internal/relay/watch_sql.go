package relay

import (
	"context"

	"github.com/semel/semel/internal/pg"
)

// watch wakes the relay for the messages that others commit, until ctx ends.
func (r *Relay) watch(ctx context.Context) {
	const messages = `FROM {schema}.relay_outbox WHERE true`
	r.DB.Watch(ctx, pg.Watch{Newest: pg.NewestDue(messages), Anything: pg.AnyDue(messages) + ` OR ` + anyLogIsDue, Poll: r.Wake, Every: r.Poll})
}
