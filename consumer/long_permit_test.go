package consumer_test

import (
	"context"
	"testing"
	"time"

	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
)

func TestLongPermitOutlastsARenewalThatGetsNoAnswer(t *testing.T) {
	r := newRig(t)
	// The first write takes the permit, and the second is its first renewal.
	r.Exec(`CREATE SEQUENCE writes; CREATE TABLE renewals (in_time boolean);
		CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS
			'BEGIN IF nextval(''public.writes'') = 2 THEN PERFORM pg_sleep(60); END IF; RETURN NEW; END';
		CREATE TRIGGER stall BEFORE INSERT ON semel.journal_permits FOR EACH ROW EXECUTE FUNCTION stall();
		CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
			'BEGIN INSERT INTO public.renewals VALUES (OLD.expires_at > clock_timestamp()); RETURN NEW; END';
		CREATE TRIGGER note BEFORE UPDATE ON semel.journal_permits FOR EACH ROW EXECUTE FUNCTION note()`)
	answered := make(chan struct{})
	defer close(answered)
	e := new(longBank).blind()
	e.Limit = effect.Limit{Name: "bank", AtOnce: 1}
	e.Call = func(context.Context, string, int) (string, error) { <-answered; return "paid", nil }
	r.order("o1")
	r.run(r.longWorker(longCalling(e, "a"), leaseOf(8*time.Second)))

	testenv.Eventually(t, "a renewal", func() bool { return testenv.Value[bool](r.Env, `SELECT EXISTS (SELECT FROM renewals)`) })
	r.wantCount(0, `SELECT count(*) FROM renewals WHERE NOT in_time`)
}
