package task

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
)

// ContentRule is what one handler counts in a fingerprint.
type ContentRule struct {
	Pattern string
	Fields  []string
	// OwnForm is set if its codec has a canonical form, which only its worker can compute.
	OwnForm bool
}

// SetContentRules stores the rules of a consumer that is enrolled.
func SetContentRules(ctx context.Context, db *pg.DB, consumer string, rules []ContentRule) error {
	return db.Do(ctx, func(b *pg.Batch) {
		for _, r := range rules {
			b.Queue(`UPDATE {schema}.task_routes SET fields = $3::text[], own_form = $4::boolean
				WHERE consumer = $1::text AND subject = $2::text AND (fields, own_form) <> ($3::text[], $4::boolean)`,
				consumer, text.Safe(r.Pattern), append([]string{}, r.Fields...), r.OwnForm)
		}
	})
}

// ContentRules returns the rules of the handlers that each of the consumers has now.
func ContentRules(ctx context.Context, db *pg.DB, consumers []string) (map[string][]ContentRule, error) {
	rules := map[string][]ContentRule{}
	err := db.Do(ctx, func(b *pg.Batch) {
		pg.Each(b.Queue(`SELECT consumer, subject, fields, own_form FROM {schema}.task_routes
			WHERE consumer = ANY ($1::text[]) AND dropped_at IS NULL`, consumers), func(rows pgx.Rows) error {
			var consumer string
			var r ContentRule
			err := rows.Scan(&consumer, &r.Pattern, &r.Fields, &r.OwnForm)
			rules[consumer] = append(rules[consumer], r)
			return err
		})
	})
	return rules, err
}
