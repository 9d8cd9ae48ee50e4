package main

import (
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/effect"
)

type call struct{ What, Key string }

// No effect has a lookup, so an unknown outcome is held.
var (
	plain = effect.Effect[call, string]{
		Name: "plain", PauseAfter: 1000, Timeout: 10 * time.Second, Settle: time.Second, Call: send,
		Undo: func(ctx context.Context, _ string, in call, _ string) error {
			_, err := ask(ctx, "undo", in.Key)
			return err
		},
	}
	// flaky fails, having done nothing, until the program is mended.
	flaky = effect.Effect[call, string]{Name: "flaky", Call: func(ctx context.Context, reference string, in call) (string, error) {
		if !*mended {
			return "", semel.RetryAfter(time.Hour, errors.New("not mended yet"))
		}
		return send(ctx, reference, in)
	}}
	pausing = effect.Effect[call, string]{Name: "pausing", Call: send, PauseAfter: 1}
	guarded = effect.Effect[call, string]{
		Name: "guarded", Call: send,
		LookAlike: &effect.LookAlike[call]{Exact: func(in call) []string { return []string{in.What} }, Window: time.Hour},
	}
)

func send(ctx context.Context, _ string, in call) (string, error) { return ask(ctx, in.What, in.Key) }

// ask calls the test's provider.
func ask(ctx context.Context, what, key string) (string, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, os.Getenv("PROVIDER_URL")+"/"+what+"/"+key, nil)
	if err != nil {
		return "", err
	}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return "", errors.New(resp.Status)
	}
	answer, err := io.ReadAll(resp.Body)
	return string(answer), err
}
