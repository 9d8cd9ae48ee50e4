package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync/atomic"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/dev/process"
)

// bookingAt is a build of examples/booking with no flags, and a provider that answers at once.
func (b *bench) bookingAt(path string) contender {
	return contender{path, func(ctx context.Context, s *system) error {
		var charges atomic.Int64
		provider := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			var charge struct{ Customer string }
			if err := json.NewDecoder(r.Body).Decode(&charge); err != nil {
				http.Error(w, err.Error(), http.StatusBadRequest)
				return
			}
			charges.Add(1)
			w.WriteHeader(http.StatusCreated)
			_ = json.NewEncoder(w).Encode(map[string]string{"id": "ch_" + charge.Customer}) // The submitter checks it.
		}))
		s.onClose(provider.Close)
		site, err := b.startSemel(ctx, s, process.Options{Path: path, Env: []string{"PROVIDER_URL=" + provider.URL}})
		s.submit = func(ctx context.Context, key string) error {
			trip := map[string]any{"trip_id": key, "customer": key, "cents": 100}
			booked, err := consumer.SubmitAndWait[map[string]string](ctx, site.js, "tasks.trips.book", key, trip)
			if err == nil && booked["charge_id"] != "ch_"+key {
				return fmt.Errorf("trip %s has the result %q", key, booked)
			}
			return err
		}
		s.check = func(ctx context.Context, tasks int) error {
			if got := int(charges.Load()); got != tasks {
				return fmt.Errorf("wrong count: %d charges for %d trips", got, tasks)
			}
			return site.check(ctx, tasks, map[string]int{"trips": tasks})
		}
		return err
	}}
}
