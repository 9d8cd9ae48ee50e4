package schedule

import (
	"context"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/telemetry"
)

// Observe reads the gauges from Postgres at each collection, until stop.
func Observe(db *pg.DB, t *telemetry.Telemetry) (stop func(), err error) {
	return t.ObserveSchedules(func(ctx context.Context) (telemetry.ScheduleLevel, error) {
		total, notable, err := Survey(ctx, db)
		level := telemetry.ScheduleLevel{Total: total, Stuck: map[string]int64{}}
		for _, trouble := range Troubles {
			level.Stuck[string(trouble)] = 0 // So that an alert ends.
		}
		for _, s := range notable {
			level.Lag = max(level.Lag, s.Late)
			if s.Trouble != "" {
				level.Stuck[string(s.Trouble)]++
			}
		}
		return level, err
	})
}
