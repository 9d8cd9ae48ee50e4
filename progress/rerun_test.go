package progress_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/await"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/progress"
)

var errBusy = semel.Definite(errors.New("the model is busy"))

func TestAReaderEndsWithTheRunThatCommitted(t *testing.T) {
	for name, c := range map[string]struct {
		second, want string
		resets       []string
		events       int
	}{
		"equal":     {"a b c", "text: a b c", nil, 3},
		"longer":    {"a b c d", "text: a b c d", nil, 4},
		"different": {"a x c", "text: a x c", []string{"text 1"}, 5},
		"shorter":   {"a b", "text: a b", []string{"text 2"}, 3},
		"silent":    {"", "", []string{"text 0"}, 3},
	} {
		t.Run(name, func(t *testing.T) {
			r, seen := newRig(t), make(gate)
			r.start(func(ctx context.Context, task *job) (string, error) {
				if task.Attempt > 1 {
					return "ok", say(ctx, "text", c.second)
				}
				err := say(ctx, "text", "a b c")
				seen.pass(ctx)
				return "", cmp.Or(err, errBusy)
			})
			away := r.open("k").readText("text: a b c")
			stays := r.open("k")
			stays.readUntil(func() bool {
				if stays.events == 3 && !isClosed(seen) {
					close(seen)
				}
				return stays.ended
			}).want(c.want, c.resets...)
			away.readToEnd().want(c.want, c.resets...)
			if away.events != c.events || string(away.state.Result) != `"ok"` {
				t.Errorf("the reader got %d events and the result %s, want %d", away.events, away.state.Result, c.events)
			}
			for event, err := range r.tasks.Follow(t.Context(), "k", "") {
				if must(t, err); event.Kind == "reset" {
					t.Errorf("a late reader got a reset to %d", event.Index)
				}
			}
			r.open("k").readToEnd().want(c.want)
		})
	}
}

func isClosed(g gate) bool {
	select {
	case <-g:
		return true
	default:
		return false
	}
}

func TestAConversationKeepsWhatItsReplayedStepsWrote(t *testing.T) {
	r := newRig(t)
	var replies atomic.Int32
	lookUp := effect.Effect[int, int]{Name: "look", Call: func(ctx context.Context, _ string, n int) (int, error) {
		return n, say(ctx, "chat", "(looking)")
	}}
	r.start(func(ctx context.Context, _ *job) (string, error) {
		for turn := 1; ; turn++ {
			said, err := await.Next[string](ctx, "chat", time.Hour)
			if err != nil || said == "bye" {
				return "", err
			}
			if err := say(ctx, "chat", said); err != nil {
				return "", err
			}
			_, err = effect.Memo(ctx, fmt.Sprint("turn-", turn), func(ctx context.Context) (int, error) {
				if _, err := effect.Tool(ctx, lookUp, turn); err != nil {
					return 0, err
				}
				return turn, say(ctx, "chat", fmt.Sprint("<reply> ", replies.Add(1)))
			})
			if err == nil {
				_, err = effect.Tool(ctx, lookUp, -turn)
			}
			if err != nil {
				return "", err
			}
		}
	})
	p, want := r.open("k"), "chat:"
	for turn := 1; turn <= 3; turn++ {
		r.send(fmt.Sprint(turn), "hello")
		want += fmt.Sprintf(" hello (looking) <reply> %d (looking)", turn)
		p.readToWait(fmt.Sprint("chat #", turn+1)).want(want)
	}
	r.send("last", "bye")
	p.readToEnd().want(want)
	if n := r.Count(`SELECT count(*) FROM semel.progress_events`); n != 15 || p.events != 15 {
		t.Errorf("%d events are stored and %d were read, want 15", n, p.events)
	}
}

func TestAStepsEventsOutliveARunThatCutThemOff(t *testing.T) {
	r := newRig(t)
	r.start(func(ctx context.Context, task *job) (string, error) {
		if err := say(ctx, "text", fmt.Sprint("attempt ", task.Attempt)); err != nil || task.Attempt == 2 {
			return "", cmp.Or(err, errBusy)
		}
		_, err := effect.Memo(ctx, "reply", func(ctx context.Context) (int, error) { return 0, say(ctx, "text", fmt.Sprint("reply ", task.Attempt)) })
		if err != nil || task.Attempt == 1 {
			return "", cmp.Or(err, errBusy)
		}
		return "", say(ctx, "text", "end")
	})
	if got := r.open("k").readToEnd().text(); got != "text: attempt 3 reply 1 end" {
		t.Errorf("the reader has %q", got)
	}
}

func TestTheEventsOfAFailedTryAreTakenBack(t *testing.T) {
	r, seen := newRig(t), make(gate)
	r.start(func(ctx context.Context, _ *job) (string, error) {
		_, err := effect.Memo(ctx, "first", func(ctx context.Context) (int, error) {
			err := say(ctx, "text", "It is rai")
			seen.pass(ctx)
			return 0, cmp.Or(err, errBusy)
		})
		if effect.MustReturn(err) {
			return "", err
		}
		if _, err = effect.Memo(ctx, "fallback", func(ctx context.Context) (int, error) { return 0, say(ctx, "text", "It is") }); err != nil {
			return "", err
		}
		return await.Next[string](ctx, "chat", time.Hour)
	})
	p := r.open("k").readText("text: It is rai")
	close(seen)
	p.readToWait("chat #1").want("text: It is", "text 2")
	r.send("1", "bye")
	p.readToEnd().want("text: It is", "text 2")
}

func TestParallelBranchesWriteTheirOwnStreams(t *testing.T) {
	r := newRig(t)
	branch := func(name string) func(context.Context) error {
		return func(ctx context.Context) error {
			_, err := effect.Memo(ctx, name, func(ctx context.Context) (int, error) { return 0, say(ctx, name, "1 2 3") })
			if err == nil {
				err = await.Sleep(ctx, "nap-"+name, 50*time.Millisecond)
			}
			if err != nil {
				return err
			}
			return say(ctx, name, "4")
		}
	}
	r.start(func(ctx context.Context, _ *job) (string, error) {
		return "", await.Parallel(ctx, branch("a"), branch("b"))
	})
	r.open("k").readToEnd().want("a: 1 2 3 4; b: 1 2 3 4")
}

func TestARunThatHasLostItsLeaseWritesNothing(t *testing.T) {
	r, taken, stopped := newRig(t), make(gate), make(gate)
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		err := say(ctx, "text", "mine")
		taken.pass(ctx)
		err = cmp.Or(err, say(ctx, "text", "stale"))
		<-ctx.Done()
		close(stopped)
		return "", err
	}, func(cfg *consumer.Config) { cfg.Lease = time.Hour })) // So that no renewal tells it.
	r.submit("k")
	r.open("k").readText("text: mine")
	r.Exec(`UPDATE semel.task_pending SET token = gen_random_uuid()`)
	close(taken)
	testenv.Receive(t, "the run is stopped", stopped)
	r.WantRows(`SELECT convert_from(value, 'UTF8') FROM semel.progress_events`, `"mine"`)
}

func TestTheTasksOfOneKeyKeepTheirStreamsApart(t *testing.T) {
	r := newRig(t)
	r.start(func(ctx context.Context, task *job) (string, error) {
		if task.Data == 0 {
			task.Handoff("on", "tasks.job", 1)
			return "first", say(ctx, "text", "a b")
		}
		return "second", cmp.Or(say(ctx, "text", "c"), say(ctx, "notes", "d"))
	})
	p := r.open("k").readToEnd()
	if p.want("notes: d; text: a b; text#2: c"); string(p.state.Result) != `"second"` {
		t.Errorf("the result is %s", p.state.Result)
	}
}

func TestTwoConsumersWriteAtOnce(t *testing.T) {
	r, seen := newRig(t), make(gate)
	handle := func(ctx context.Context, _ *job) (string, error) {
		for i := range 5 {
			if _, err := effect.Memo(ctx, fmt.Sprint(i), func(ctx context.Context) (int, error) { return i, progress.Write(ctx, "n", i) }); err != nil {
				return "", err
			}
		}
		seen.pass(ctx)
		return "", nil
	}
	r.run(r.worker(handle))
	r.run(r.worker(handle, func(cfg *consumer.Config) { cfg.Name = "audit" }))
	r.submit("k")
	p := r.open("k").readText("n: 0 1 2 3 4; n#2: 0 1 2 3 4")
	close(seen)
	p.readToEnd().want("n: 0 1 2 3 4; n#2: 0 1 2 3 4")
}

func sayInMemo(ctx context.Context, stream, words string) error {
	_, err := effect.Memo(ctx, words, func(ctx context.Context) (int, error) { return 0, say(ctx, stream, words) })
	return err
}
