package await_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/semel/semel"
	"github.com/semel/semel/admin"
	"github.com/semel/semel/effect/httpmemo"
	"github.com/semel/semel/tasks"
)

// model answers a prompt with itself and the request's number, and "busy" once with a 503.
type model struct {
	url   string
	asked atomic.Int32
}

func newModel(t *testing.T) *model {
	m := new(model)
	var wasBusy atomic.Bool
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		prompt, _ := io.ReadAll(r.Body)
		if string(prompt) == "busy" && !wasBusy.Swap(true) {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		fmt.Fprintf(w, "%s/%d", prompt, m.asked.Add(1))
	}))
	t.Cleanup(server.Close)
	m.url = server.URL
	return m
}

// chat sends the prompts under one name, as an SDK's own loop does, and returns the answers.
func (m *model) chat(ctx context.Context, prompts ...string) (string, error) {
	var answers []string
	for _, prompt := range prompts {
		req, err := http.NewRequestWithContext(httpmemo.Name(ctx, "agent"), http.MethodPost, m.url, strings.NewReader(prompt))
		if err != nil {
			return "", err
		}
		resp, err := (&http.Client{Transport: new(httpmemo.Transport)}).Do(req)
		if err != nil {
			return "", err
		}
		body, err := io.ReadAll(resp.Body)
		if err := errors.Join(err, resp.Body.Close()); err != nil {
			return "", err
		}
		answers = append(answers, fmt.Sprint(resp.StatusCode, " ", string(body)))
	}
	return strings.Join(answers, ", "), nil
}

func TestLoopUnderOneNameGetsItsResponsesAgainInOrder(t *testing.T) {
	r, m := newRig(t), newModel(t)
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		answers, err := m.chat(ctx, "a", "busy", "busy", "a")
		return answers, errors.Join(err, rerun(ctx, "settle"))
	}))
	r.submit("k", 0)
	r.wantResult("k", "200 a/1, 503 busy/2, 200 busy/3, 200 a/4")
	wantEqual(t, "the requests", m.asked.Load(), 4)
}

func TestMendedPromptIsAskedUnlessACallHasFollowedIt(t *testing.T) {
	for want, calls := range map[string]bool{"200 same/1, 200 good/4, 200 next/5": false, "200 same/1, 200 bad/2, 200 next/3": true} {
		t.Run(fmt.Sprint("a call follows: ", calls), func(t *testing.T) {
			r, m := newRig(t), newModel(t)
			var mended atomic.Bool
			r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
				answers, err := m.chat(ctx, "same", map[bool]string{false: "bad", true: "good"}[mended.Load()], "next")
				if err == nil && calls {
					_, err = r.charge.Do(ctx, "pay", 5)
				}
				if err == nil && !mended.Load() {
					err = semel.Permanent(errors.New("the answer makes no sense"))
				}
				return answers, err
			}))
			r.submit("k", 0)
			r.waitPhase("k", tasks.Dead)
			mended.Store(true)
			r.operate(admin.Redrive, "k")
			r.wantResult("k", want)
		})
	}
}

func TestRequestsThatOverlapUnderOneNameEachGetTheirOwnResponseAgain(t *testing.T) {
	r := newRig(t)
	m := new(model)
	prompts := []string{"tea", "laptop", "tea", "desk"}
	var arrived sync.WaitGroup
	arrived.Add(len(prompts))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if m.asked.Add(1) <= int32(len(prompts)) {
			arrived.Done()
			arrived.Wait()
		}
		_, _ = io.Copy(w, req.Body)
	}))
	t.Cleanup(server.Close)
	m.url = server.URL
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		answers := make([]string, len(prompts))
		var all errgroup.Group
		if r.runs.Load() > 1 {
			all.SetLimit(1) // Reruns ask one by one, each in another order.
		}
		for i := range prompts {
			i = (i + int(r.runs.Load())) % len(prompts)
			all.Go(func() (err error) {
				answers[i], err = m.chat(ctx, prompts[i])
				return err
			})
		}
		if err := all.Wait(); err != nil {
			return "", err
		}
		if got := fmt.Sprint(answers); got != "[200 tea 200 laptop 200 tea 200 desk]" {
			return got, nil
		}
		total, err := m.chat(ctx, "total")
		for i := range prompts {
			err = cmp.Or(err, rerun(ctx, fmt.Sprint("settle ", i)))
		}
		return total, err
	}))
	r.submit("k", 0)
	r.wantResult("k", "200 total")
	wantEqual(t, "the requests", m.asked.Load(), 5)
}

func TestRequestWithTheTimeInItKeepsItsPlace(t *testing.T) {
	r, m := newRig(t), newModel(t)
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		answers, err := m.chat(ctx, fmt.Sprint("a at ", r.runs.Load()), "b", fmt.Sprint("c at ", r.runs.Load()))
		return answers, cmp.Or(err, rerun(ctx, "settle"))
	}))
	r.submit("k", 0)
	r.wantResult("k", "200 a at 1/1, 200 b/2, 200 c at 1/3")
}

func TestRequestThatADeployPutsFirstDoesNotShiftTheAnswers(t *testing.T) {
	r, m := newRig(t), newModel(t)
	r.run(r.worker(func(ctx context.Context, _ *job) (string, error) {
		prompts := []string{"price"}
		if r.runs.Load() > 1 {
			prompts = []string{"language", "price"}
		}
		answers, err := m.chat(ctx, prompts...)
		return answers, cmp.Or(err, rerun(ctx, "settle"))
	}))
	r.submit("k", 0)
	if state := r.waitPhase("k", tasks.Dead); !strings.Contains(state.Error, "has gone to another") {
		t.Errorf("it died of: %s", state.Error)
	}
}
