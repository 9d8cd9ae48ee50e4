// Package models_test runs OpenAI's and Anthropic's SDKs through httpmemo, against
// stand-ins on loopback.
package models_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/anthropics/anthropic-sdk-go/v2"
	anthropicoption "github.com/anthropics/anthropic-sdk-go/v2/option"
	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"

	"github.com/semel/semel"
	"github.com/semel/semel/effect"
	"github.com/semel/semel/effect/httpmemo"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/migrations"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// sdk is a vendor's client and its server's format. In a response, # stands for the request's number.
type sdk struct {
	document string
	events   []string
	// ask and stream return a tool call's id and arguments.
	ask, stream func(ctx context.Context, url string, web *http.Client) (string, error)
}

var chat = openai.ChatCompletionNewParams{Model: "m", Messages: []openai.ChatCompletionMessageParamUnion{openai.UserMessage("hi")}}

func openAI(url string, web *http.Client) *openai.ChatCompletionService {
	client := openai.NewClient(option.WithBaseURL(url), option.WithAPIKey("secret"), option.WithHTTPClient(web))
	return &client.Chat.Completions
}

var message = anthropic.MessageNewParams{Model: "m", MaxTokens: 10, Messages: []anthropic.MessageParam{anthropic.NewUserMessage(anthropic.NewTextBlock("hi"))}}

func claude(url string, web *http.Client) *anthropic.MessageService {
	client := anthropic.NewClient(anthropicoption.WithBaseURL(url), anthropicoption.WithAPIKey("secret"), anthropicoption.WithHTTPClient(web))
	return &client.Messages
}

var sdks = map[string]sdk{
	"openai": {
		document: `{"choices":[{"message":{"tool_calls":[{"id":"call_#","type":"function","function":{"name":"f","arguments":"{\"n\":9007199254740993}"}}]}}]}`,
		events: []string{
			`data: {"id":"c","choices":[{"index":0,"delta":{"tool_calls":[{"index":0,"id":"call_#","type":"function","function":{"name":"f","arguments":"{\"n\":"}}]}}]}`,
			`data: {"id":"c","choices":[{"index":0,"delta":{"tool_calls":[{"index":0,"function":{"arguments":"9007199254740993}"}}]}}]}`,
			`data: {"id":"c","choices":[{"index":0,"delta":{},"finish_reason":"tool_calls"}]}`,
			`data: [DONE]`,
		},
		ask: func(ctx context.Context, url string, web *http.Client) (string, error) {
			reply, err := openAI(url, web).New(ctx, chat)
			if err != nil {
				return "", err
			}
			call := reply.Choices[0].Message.ToolCalls[0].AsFunction() // It reads the raw JSON, which json.Marshal loses.
			return call.ID + call.Function.Arguments, nil
		},
		stream: func(ctx context.Context, url string, web *http.Client) (string, error) {
			var whole openai.ChatCompletionAccumulator
			stream := openAI(url, web).NewStreaming(ctx, chat)
			defer stream.Close()
			for stream.Next() {
				whole.AddChunk(stream.Current())
			}
			if err := stream.Err(); err != nil {
				return "", err
			}
			call := whole.Choices[0].Message.ToolCalls[0]
			return call.ID + call.Function.Arguments, nil
		},
	},
	"anthropic": {
		document: `{"type":"message","role":"assistant","content":[{"type":"tool_use","id":"call_#","name":"f","input":{"n":9007199254740993}}]}`,
		events: []string{
			"event: message_start\n" + `data: {"type":"message_start","message":{"type":"message","role":"assistant","content":[]}}`,
			"event: content_block_start\n" + `data: {"type":"content_block_start","index":0,"content_block":{"type":"tool_use","id":"call_#","name":"f","input":{}}}`,
			"event: content_block_delta\n" + `data: {"type":"content_block_delta","index":0,"delta":{"type":"input_json_delta","partial_json":"{\"n\":9007199254740993}"}}`,
			"event: content_block_stop\n" + `data: {"type":"content_block_stop","index":0}`,
			"event: message_delta\n" + `data: {"type":"message_delta","delta":{"stop_reason":"tool_use"}}`,
			"event: message_stop\n" + `data: {"type":"message_stop"}`,
		},
		ask: func(ctx context.Context, url string, web *http.Client) (string, error) {
			reply, err := claude(url, web).New(ctx, message)
			if err != nil {
				return "", err
			}
			call := reply.Content[0].AsToolUse()
			return call.ID + string(call.Input), nil
		},
		stream: func(ctx context.Context, url string, web *http.Client) (string, error) {
			var whole anthropic.Message
			var err error
			stream := claude(url, web).NewStreaming(ctx, message)
			defer stream.Close()
			for stream.Next() {
				err = errors.Join(err, whole.Accumulate(stream.Current()))
			}
			if err = errors.Join(err, stream.Err()); err != nil {
				return "", err
			}
			return whole.Content[0].ID + string(whole.Content[0].Input), nil
		},
	},
}

// serve answers the third request with half a stream, and the first with a 429.
func (s sdk) serve(w http.ResponseWriter, r *http.Request, n int64) {
	var req struct{ Stream bool }
	_ = json.NewDecoder(r.Body).Decode(&req)
	kind, body := "application/json", s.document
	switch {
	case n == 1:
		w.Header().Set("Retry-After", "1")
		w.WriteHeader(http.StatusTooManyRequests)
		return
	case n == 3:
		kind, body = "text/event-stream", strings.Join(s.events[:2], "\n\n")+"\n\n"
	case req.Stream:
		kind, body = "text/event-stream", strings.Join(s.events, "\n\n")+"\n\n"
	}
	w.Header().Set("Content-Type", kind)
	_, _ = io.WriteString(w, strings.ReplaceAll(body, "#", fmt.Sprint(n)))
}

func TestARerunGetsTheSameAnswerAndNeverHalfOfOne(t *testing.T) {
	for name, s := range sdks {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			env := testenv.New(t)
			ledger, err := effect.NewLedger(effect.Config{Pool: env.Pool, Name: "agent", Strict: true})
			if err := errors.Join(err, migrations.Up(t.Context(), env.Pool, "")); err != nil {
				t.Fatal(err)
			}
			var asked atomic.Int64
			server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { s.serve(w, r, asked.Add(1)) }))
			defer server.Close()
			web := &http.Client{Transport: &httpmemo.Transport{Base: server.Client().Transport}}
			run := func(memo string) context.Context {
				return httpmemo.Name(ledger.Context(semel.WithKey(t.Context(), "task")), memo)
			}

			for range 2 {
				if got, err := s.ask(run("plain"), server.URL, web); got != `call_2{"n":9007199254740993}` {
					t.Fatalf("got %s, %v", got, err)
				}
			}
			if got, err := s.stream(run("streamed"), server.URL, web); !errors.Is(err, io.ErrUnexpectedEOF) {
				t.Fatalf("half a stream gave %s, %v", got, err)
			}
			for range 2 {
				if got, err := s.stream(run("streamed"), server.URL, web); got != `call_4{"n":9007199254740993}` {
					t.Fatalf("got %s, %v", got, err)
				}
			}
			if leaks := env.Count(`SELECT count(*) FROM semel.journal_memos WHERE position('secret' IN value) > 0`); leaks > 0 || asked.Load() != 4 {
				t.Errorf("%d requests, and %d memos with the API key", asked.Load(), leaks)
			}
		})
	}
}
