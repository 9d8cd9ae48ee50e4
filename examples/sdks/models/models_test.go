// Package models_test runs OpenAI's and Anthropic's SDKs through httpmemo, against
// stand-ins on loopback.
package models_test

import (
	"context"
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
	"github.com/anthropics/anthropic-sdk-go/v2/toolrunner"
	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/auth"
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
	ask, stream func(ctx context.Context, p *provider) (string, error)
}

var chat = openai.ChatCompletionNewParams{Model: "m", Messages: []openai.ChatCompletionMessageParamUnion{openai.UserMessage("hi")}}

// identity is a workload's own token, which an SDK exchanges for the provider's.
type identity struct{}

func (identity) TokenType() auth.SubjectTokenType { return auth.SubjectTokenTypeJWT }

func (identity) GetToken(context.Context, auth.HTTPDoer) (string, error) { return "workload", nil }

func openAI(p *provider) *openai.ChatCompletionService {
	login := option.WithAPIKey("secret")
	if p.federated {
		login = option.WithWorkloadIdentity(auth.WorkloadIdentity{IdentityProviderID: "p", ServiceAccountID: "a", Provider: identity{}})
	}
	client := openai.NewClient(option.WithBaseURL(p.server.URL), option.WithHTTPClient(p.web), login)
	return &client.Chat.Completions
}

var message = anthropic.MessageNewParams{Model: "m", MaxTokens: 10, Messages: []anthropic.MessageParam{anthropic.NewUserMessage(anthropic.NewTextBlock("hi"))}}

func claude(p *provider) *anthropic.MessageService {
	login := anthropicoption.WithAPIKey("secret")
	if p.federated {
		token := func(context.Context) (string, error) { return "workload", nil }
		login = anthropicoption.WithFederationTokenProvider(token, anthropicoption.FederationOptions{FederationRuleID: "r", OrganizationID: "o"})
	}
	client := anthropic.NewClient(anthropicoption.WithBaseURL(p.server.URL), anthropicoption.WithHTTPClient(p.web), login)
	return &client.Messages
}

var sdks = map[string]sdk{
	"openai": {
		document: `{"choices":[{"message":{"tool_calls":[{"id":"call_#","type":"function","function":{"name":"f","arguments":"{\"n\":9007199254740993}"}}]}}]}`,
		events: []string{
			`data: {"id":"c","choices":[{"index":0,"delta":{"role":"assistant","content":"Let me see."}}]}`,
			`data: {"id":"c","choices":[{"index":0,"delta":{"tool_calls":[{"index":0,"id":"call_#","type":"function","function":{"name":"f","arguments":"{\"n\":"}}]}}]}`,
			`data: {"id":"c","choices":[{"index":0,"delta":{"tool_calls":[{"index":0,"function":{"arguments":"9007199254740993}"}}]}}]}`,
			`data: {"id":"c","choices":[{"index":0,"delta":{},"finish_reason":"tool_calls"}]}`,
			`data: [DONE]`,
		},
		ask: func(ctx context.Context, p *provider) (string, error) {
			reply, err := openAI(p).New(ctx, chat)
			if err != nil {
				return "", err
			}
			call := reply.Choices[0].Message.ToolCalls[0].AsFunction() // It reads the raw JSON, which json.Marshal loses.
			return call.ID + call.Function.Arguments, nil
		},
		stream: func(ctx context.Context, p *provider) (string, error) {
			var whole openai.ChatCompletionAccumulator
			stream := openAI(p).NewStreaming(ctx, chat)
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
		ask: func(ctx context.Context, p *provider) (string, error) {
			reply, err := claude(p).New(ctx, message)
			if err != nil {
				return "", err
			}
			call := reply.Content[0].AsToolUse()
			return call.ID + string(call.Input), nil
		},
		stream: func(ctx context.Context, p *provider) (string, error) {
			var whole anthropic.Message
			var err error
			stream := claude(p).NewStreaming(ctx, message)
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

// response is one step of a stand-in's script. The last step repeats.
type response struct {
	status     int
	kind, body string
}

const (
	document = "application/json"
	events   = "text/event-stream"
)

func streamOf(kind string, parts []string) response {
	return response{http.StatusOK, kind, strings.Join(parts, "\n\n") + "\n\n"}
}

// provider is a stand-in, with a client that reaches nothing else.
type provider struct {
	*testenv.Env
	t             *testing.T
	ledger        *effect.Ledger
	server        *httptest.Server
	web           *http.Client
	federated     bool
	asked, tokens atomic.Int64
}

func newProvider(t *testing.T, script ...response) *provider {
	t.Parallel()
	p := &provider{Env: testenv.New(t), t: t}
	var err error
	p.ledger, err = effect.NewLedger(effect.Config{Pool: p.Pool, Name: "agent"})
	if err := errors.Join(err, migrations.Up(t.Context(), p.Pool, "")); err != nil {
		t.Fatal(err)
	}
	p.server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.HasSuffix(r.URL.Path, "/oauth/token") {
			p.tokens.Add(1)
			w.Header().Set("Content-Type", document)
			_, _ = io.WriteString(w, `{"access_token":"secret","token_type":"Bearer","expires_in":3600}`)
			return
		}
		n := int(p.asked.Add(1))
		next := script[min(n, len(script))-1]
		w.Header().Set("Content-Type", next.kind)
		if next.status == http.StatusTooManyRequests {
			w.Header().Set("Retry-After", "1")
		}
		w.WriteHeader(next.status)
		_, _ = io.WriteString(w, strings.ReplaceAll(next.body, "#", fmt.Sprint(n)))
	}))
	t.Cleanup(p.server.Close)
	p.web = &http.Client{Transport: &httpmemo.Transport{Base: p}}
	return p
}

// RoundTrip sends every request to the stand-in, since OpenAI's SDK has a fixed address for tokens.
func (p *provider) RoundTrip(req *http.Request) (*http.Response, error) {
	req = req.Clone(req.Context())
	req.URL.Scheme, req.URL.Host = "http", p.server.Listener.Addr().String()
	return p.server.Client().Transport.RoundTrip(req)
}

func (p *provider) run() context.Context {
	return httpmemo.Name(p.ledger.Context(semel.WithKey(p.t.Context(), "task")), "turn")
}

// expect checks that two runs get the answer to the nth request, and that it was the last.
func (p *provider) expect(ask func(context.Context, *provider) (string, error), n int64) {
	p.t.Helper()
	for range 2 {
		if got, err := ask(p.run(), p); got != fmt.Sprintf(`call_%d{"n":9007199254740993}`, n) {
			p.t.Fatalf("got %s, %v", got, err)
		}
	}
	leaks := p.Count(`SELECT count(*) FROM semel.journal_memos WHERE position('secret' IN value) > 0`)
	if leaks > 0 || p.asked.Load() != n {
		p.t.Errorf("%d requests, and %d memos with a credential", p.asked.Load(), leaks)
	}
}

func TestARerunGetsTheSameAnswerAndNeverHalfOfOne(t *testing.T) {
	for name, s := range sdks {
		answer := response{http.StatusOK, document, s.document}
		t.Run(name+"/after a 429", func(t *testing.T) {
			newProvider(t, response{status: http.StatusTooManyRequests}, answer).expect(s.ask, 2)
		})
		t.Run(name+"/after a 429 inside a 200", func(t *testing.T) {
			newProvider(t, response{http.StatusOK, document, `{"error":{"code":429}}`}, answer).expect(s.ask, 2)
		})
		t.Run(name+"/after half a stream", func(t *testing.T) {
			p := newProvider(t, streamOf(events, s.events[:2]), streamOf(events, s.events))
			if got, err := s.stream(p.run(), p); !errors.Is(err, io.ErrUnexpectedEOF) {
				t.Fatalf("half a stream gave %s, %v", got, err)
			}
			p.expect(s.stream, 2)
		})
		for _, label := range []string{"text/plain", document} {
			t.Run(name+"/events as "+label, func(t *testing.T) {
				newProvider(t, streamOf(label, s.events)).expect(s.stream, 1)
			})
		}
		t.Run(name+"/no closing event", func(t *testing.T) {
			newProvider(t, streamOf(events, s.events[:len(s.events)-1])).expect(s.stream, 1)
		})
		t.Run(name+"/workload identity", func(t *testing.T) {
			p := newProvider(t, answer)
			p.federated = true
			p.expect(s.ask, 1)
			if p.tokens.Load() != 2 {
				t.Errorf("two new clients fetched %d tokens", p.tokens.Load())
			}
		})
	}
}

func TestAnthropicsToolRunnerWorksUnderOneName(t *testing.T) {
	asks := func(to string) response {
		return response{http.StatusOK, document, `{"type":"message","role":"assistant","stop_reason":"tool_use",
			"content":[{"type":"tool_use","id":"call_#","name":"mail","input":{"to":"` + to + `"}}]}`}
	}
	p := newProvider(t, asks("ann"), asks("bob"),
		response{http.StatusOK, document, `{"type":"message","role":"assistant","stop_reason":"end_turn","content":[{"type":"text","text":"sent in #"}]}`})
	type letter struct {
		To string `json:"to"`
	}
	var mailed []string
	mail := effect.Effect[letter, string]{Name: "mail", Call: func(_ context.Context, _ string, l letter) (string, error) {
		mailed = append(mailed, l.To)
		return "sent", nil
	}}
	tool, err := toolrunner.NewBetaToolFromJSONSchema("mail", "Sends a mail", func(ctx context.Context, l letter) (anthropic.BetaToolResultBlockParamContentUnion, error) {
		out, err := effect.Tool(ctx, mail, l)
		return anthropic.BetaToolResultBlockParamContentUnion{OfText: &anthropic.BetaTextBlockParam{Text: out}}, err
	})
	testenv.Must(t, err)
	client := anthropic.NewClient(anthropicoption.WithBaseURL(p.server.URL), anthropicoption.WithHTTPClient(p.web), anthropicoption.WithAPIKey("secret"))
	params := anthropic.BetaToolRunnerParams{MaxIterations: 10, BetaMessageNewParams: anthropic.BetaMessageNewParams{
		Model: "m", MaxTokens: 10, Messages: []anthropic.BetaMessageParam{anthropic.NewBetaUserMessage(anthropic.NewBetaTextBlock("hi"))},
	}}
	for range 2 {
		last, err := client.Beta.Messages.NewToolRunner([]anthropic.BetaTool{tool}, params).RunToCompletion(p.run())
		testenv.Must(t, err)
		if got := fmt.Sprint(last.Content[0].Text, mailed, p.asked.Load()); got != "sent in 3[ann bob] 3" {
			t.Errorf("the answer, the mails and the requests are %s", got)
		}
	}
}
