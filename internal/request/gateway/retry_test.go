package gateway_test

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/internal/testing/wirefault"
)

var (
	slow     = arguments{What: "a", Wait: true}
	twoWires = []wire{overStdio, overHTTP}
	oneWire  = []wire{overHTTP}
)

func TestARetryAfterATimeoutAttaches(t *testing.T) {
	onWires(t, allWires, "", func(t *testing.T, r *rig) {
		c := r.connect()
		_, giveUp := c.begin("write", slow)
		r.awaitRuns(1)
		giveUp()
		r.awaitRows(1, `gateway_requests WHERE state = 'left'`)
		second, _ := c.begin("write", slow)
		r.awaitRows(2, `gateway_requests`)
		r.release()
		(<-second).wantShared(t, "run 1")
		c.call("write", slow).wantFresh(t, "run 2") // That one was answered.
	})
}

func TestRetriesAtAnotherCopyShareOneCall(t *testing.T) {
	onWires(t, allWires, "", func(t *testing.T, r *rig) {
		copies := []*client{r.connect(), r.connect()}
		var answers []<-chan answer
		for i := range 20 {
			answered, _ := copies[i%2].begin("idempotent", slow)
			answers = append(answers, answered)
		}
		r.awaitRows(20, `gateway_requests`)
		r.release()
		for _, answered := range answers {
			if got := <-answered; got.text != "run 1" {
				t.Errorf("got %+v", got)
			}
		}
		r.wantRuns(1)
	})
}

func TestALostAnswerIsReplayedOnce(t *testing.T) {
	onWires(t, allWires, "", func(t *testing.T, r *rig) {
		r.connect().lose("write", slow)
		other := r.connect()
		// Spelling does not count.
		other.call("zread", arguments{}).wantFresh(t, "run 2")
		respelled := &mcp.CallToolParams{Name: "write", Arguments: json.RawMessage(`{"wait":true,"what":"\u0061"}`)}
		other.try(t.Context(), respelled).wantReplay(t, "run 1")
		other.call("write", slow).wantFresh(t, "run 3")
	})
}

func TestAReplayEndsAfterTenMinutes(t *testing.T) {
	onWires(t, oneWire, "", func(t *testing.T, r *rig) {
		c := r.connect()
		c.lose("write", slow)
		r.env.Exec(`UPDATE semel.journal_effects SET updated_at = updated_at - interval '10 min'`)
		c.call("write", slow).wantFresh(t, "run 2")
	})
}

func TestALostAnswerIsKeptWhateverCallsComeBetween(t *testing.T) {
	onWires(t, twoWires, "", func(t *testing.T, r *rig) {
		c := r.connect()
		c.lose("write", slow)
		c.call("pay", arguments{What: "the time"}).wantFresh(t, "run 2")
		c.keyed("k", "write", slow).wantFresh(t, "run 3")
		c.call("write", slow).wantReplay(t, "run 1")
		c.call("write", slow).wantFresh(t, "run 4")
	})
}

func TestParallelCallsThatWereLostAreAllReplayed(t *testing.T) {
	onWires(t, twoWires, "", func(t *testing.T, r *rig) {
		c, other := r.connect(), arguments{What: "b", Wait: true}
		_, giveUpFirst := c.begin("write", slow)
		r.awaitRuns(1)
		_, giveUpSecond := c.begin("write", other)
		r.awaitRuns(2)
		giveUpFirst()
		giveUpSecond()
		r.awaitRows(2, `gateway_requests WHERE state = 'left'`)
		r.release()
		r.awaitRows(2, `journal_effects WHERE state = 'done'`)
		c.call("write", slow).wantReplay(t, "run 1")
		c.call("write", other).wantReplay(t, "run 2")
	})
}

func TestAnsweredCallsArePassedOn(t *testing.T) {
	onWires(t, allWires, "", func(t *testing.T, r *rig) {
		copies := []*client{r.connect(), r.connect()}
		for i, what := range "aba" + strings.Repeat("a", 20) {
			copies[i%2].call("write", arguments{What: string(what)}).wantFresh(t, fmt.Sprint("run ", i+1))
		}
	})
}

func TestAKeyRunsOnce(t *testing.T) {
	onWires(t, allWires, "tools: {pay: {key_from: note}}", func(t *testing.T, r *rig) {
		c, a := r.connect(), arguments{What: "a"}
		c.keyed("k", "write", a).wantFresh(t, "run 1")
		for _, name := range []string{"semel/idempotency-key", "io.modelcontextprotocol/idempotencyKey", "io.modelcontextprotocol/idempotency-key"} {
			c.try(t.Context(), &mcp.CallToolParams{Name: "write", Arguments: a, Meta: mcp.Meta{name: "k"}}).wantShared(t, "run 1")
		}
		c.keyed("k", "write", arguments{What: "b"}).wantProblem(t, "key_reused")
		c.keyed("k", "idempotent", a).wantProblem(t, "key_reused")
		c.keyed(strings.Repeat("k", 256), "write", a).wantProblem(t, "request_unreadable")
		c.keyed("other", "write", a).wantFresh(t, "run 2")

		c.call("pay", arguments{Note: "n"}).wantFresh(t, "run 3")
		c.call("pay", arguments{Note: "n"}).wantShared(t, "run 3")

		// A tool's error does not prove that it did nothing.
		c.keyed("failing", "write", arguments{Fail: true})
		if got := c.keyed("failing", "write", arguments{Fail: true}); got != (answer{text: "run 4", replayed: true, isError: true}) {
			t.Fatalf("got %+v", got)
		}
	})
}

func TestReadsAreNotRecorded(t *testing.T) {
	onWires(t, allWires, "tools: {pay: {policy: read}}", func(t *testing.T, r *rig) {
		c := r.connect()
		for i, tool := range []string{"zread", "zread", "pay", "pay"} {
			c.keyed("k", tool, arguments{}).wantFresh(t, fmt.Sprint("run ", i+1))
		}
		r.awaitRows(0, `journal_effects`)

		_, giveUp := c.begin("zread", slow)
		r.awaitRuns(5)
		giveUp()
		testenv.Eventually(t, "a read's cancellation reaches the tool", func() bool {
			r.mu.Lock()
			defer r.mu.Unlock()
			return r.cancelled == 1
		})

		r.addTool("zread", nil)
		_, err := c.ListTools(t.Context(), nil)
		must(t, err)
		c.call("zread", arguments{})
		r.awaitRows(1, `journal_effects`)
	})
}

func TestABrokenUpstreamHoldsTheCall(t *testing.T) {
	onWires(t, allWires, "", func(t *testing.T, r *rig) {
		c := r.connect()
		reference := c.strand("write", slow)
		if r.transport == "stdio" {
			c.call("write", slow).wantProblem(t, "held")
			c.call("zread", arguments{}).wantFresh(t, "run 2") // From a new process.
		}
		c.kill()
		c = r.connect()
		c.call("write", arguments{What: "b"})
		runs := len(r.ran())
		c.call("write", slow).wantProblem(t, "held")
		c.keyed("new", "write", slow).wantProblem(t, "held")
		r.wantRuns(runs)
		if status := r.operate("status"); !strings.Contains(status, "effect_unknown") {
			t.Errorf("status does not show the call:\n%s", status)
		}

		if r.revision == current {
			r.operate("resolve", reference, "--absent", "--yes")
			c.call("write", slow).wantProblem(t, "held") // It may yet land.
			r.env.Exec(`UPDATE semel.journal_effects SET deadline = deadline - interval '1 h' WHERE id = $1`, reference)
			c.call("write", slow).wantFresh(t, fmt.Sprint("run ", runs+1))
		} else {
			r.operate("resolve", reference, "--done", "--output", `{"id":"ch_1"}`, "--yes")
			c.call("write", slow).wantReplay(t, "ch_1")
		}
	})
}

func TestAKilledGatewayHoldsTheCall(t *testing.T) {
	onWires(t, twoWires, "", func(t *testing.T, r *rig) {
		c := r.connect()
		c.begin("write", slow)
		r.awaitRuns(1)
		c.kill()
		r.connect().call("write", slow).wantProblem(t, "held")
		r.wantRuns(1)
	})
}

func TestACallOutlastsItsLeaseAndItsClient(t *testing.T) {
	onWires(t, []wire{overStdio, {"http", previous}}, "", func(t *testing.T, r *rig) {
		c := r.connect()
		_, giveUp := c.begin("write", slow)
		r.awaitRuns(1)
		giveUp()
		var closing sync.WaitGroup
		defer closing.Wait()
		closing.Go(func() { _ = c.Close() })
		r.awaitRows(1, `journal_effects WHERE deadline > first_sent_at + interval '3 s'`)
		r.release()
		r.awaitRows(1, `journal_effects WHERE state = 'done'`)
		r.connect().call("write", slow).wantReplay(t, "run 1")
	})
}

func TestAModelsOwnKeyNeitherSplitsNorJoinsCalls(t *testing.T) {
	onWires(t, allWires, "tools: {pay: {key_argument: key}}", func(t *testing.T, r *rig) {
		c := r.connect()
		c.lose("pay", arguments{What: "a", Wait: true, Key: "first"})
		c.call("pay", arguments{What: "a", Wait: true, Key: "second"}).wantReplay(t, "run 1")
		c.call("pay", arguments{What: "b", Key: "first"}).wantFresh(t, "run 2")
		for _, run := range r.ran() {
			r.awaitRows(1, `journal_effects WHERE id::text = '`+run.Key+`' AND convert_from(input, 'UTF8') LIKE '%"what":"`+run.What+`"%'`)
		}
	})
}

func TestAToolThatNeedsInputCompletes(t *testing.T) {
	onWires(t, allWires, "tools: {ask: {policy: replay}}", func(t *testing.T, r *rig) {
		r.server.AddTool(&mcp.Tool{Name: "ask", InputSchema: json.RawMessage(`{"type":"object"}`)},
			func(_ context.Context, req *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
				if given, ok := req.Params.InputResponses["sure"].(*mcp.ElicitResult); ok {
					return saying(given.Action), nil
				}
				question := &mcp.ElicitParams{Message: "Sure?", RequestedSchema: json.RawMessage(`{"type":"object","properties":{}}`)}
				return &mcp.CallToolResult{InputRequests: mcp.InputRequestMap{"sure": question}}, nil
			})
		c := r.connectAs(identity{options: &mcp.ClientOptions{
			ElicitationHandler: func(context.Context, *mcp.ElicitRequest) (*mcp.ElicitResult, error) {
				return &mcp.ElicitResult{Action: "accept"}, nil
			},
		}})
		c.call("ask", arguments{}).wantFresh(t, "accept")
		c.keyed("k", "ask", arguments{}).wantFresh(t, "accept")
		c.keyed("k", "ask", arguments{}).wantShared(t, "accept")
		r.awaitRows(2, `journal_effects`)
	})
}

func TestAMarkedToolIsNotRepeatedWithinItsWindow(t *testing.T) {
	const config = `
tools:
  write: {policy: replay, window: 1h, arguments: [what]}
  pay: {policy: hold, window: 1h, arguments: [what]}`
	onWires(t, oneWire, config, func(t *testing.T, r *rig) {
		c, first, reworded := r.connect(), arguments{What: "a", Note: "one"}, arguments{What: "a", Note: "two"}
		c.call("write", first).wantFresh(t, "run 1")
		c.call("pay", first).wantFresh(t, "run 2")
		c.call("write", reworded).wantReplay(t, "run 1")

		c.call("pay", reworded).wantProblem(t, "held")
		r.operate("approve", c.call("pay", reworded).reference(), "--yes")
		c.call("pay", reworded).wantFresh(t, "run 3")
		r.operate("reject", c.call("pay", reworded).reference(), "--yes")
		c.call("pay", reworded).wantProblem(t, "given_up")

		r.env.Exec(`UPDATE semel.journal_effects SET updated_at = updated_at - interval '1 hour'`)
		c.call("write", reworded).wantFresh(t, "run 4")
		c.call("pay", reworded).wantFresh(t, "run 5")
	})
}

func TestALookupSettlesAnUnknownCall(t *testing.T) {
	const config = `
tools:
  pay:
    key_argument: key
    lookup: {tool: find, arguments: {key: $reference, what: $what}, done: ^paid, absent: ^nothing}`
	onWires(t, twoWires, config, func(t *testing.T, r *rig) {
		mcp.AddTool(r.server, &mcp.Tool{Name: "find"}, func(_ context.Context, _ *mcp.CallToolRequest, args arguments) (*mcp.CallToolResult, any, error) {
			if args.Key == r.ran()[0].Key {
				return saying(args.What), nil, nil
			}
			return saying("nothing"), nil, nil
		})
		c, paid := r.connect(), arguments{What: "paid", Wait: true}
		c.strand("pay", paid)
		if got := c.call("pay", paid); !got.replayed || got.isError || !strings.Contains(got.text, "| paid") {
			t.Fatalf("got %+v", got)
		}

		r.mu.Lock()
		r.open = make(chan struct{})
		r.mu.Unlock()
		c.strand("pay", slow)
		c.call("pay", slow).wantProblem(t, "held") // It could still land.
		r.env.Exec(`UPDATE semel.journal_effects SET deadline = deadline - interval '17 min'`)
		c.call("pay", slow).wantFresh(t, "run 3")
	})
}

func TestALookupAnswersACallUnderANewKey(t *testing.T) {
	onWires(t, oneWire, "tools: {pay: {lookup: {tool: find, arguments: {what: $what}, done: ^paid}}}", func(t *testing.T, r *rig) {
		mcp.AddTool(r.server, &mcp.Tool{Name: "find"}, func(context.Context, *mcp.CallToolRequest, arguments) (*mcp.CallToolResult, any, error) {
			return saying("paid"), nil, nil
		})
		c := r.connect()
		c.strand("pay", slow)
		c.keyed("new", "pay", slow).wantReplay(t, "| paid")
		r.wantRuns(1)
		r.awaitRows(1, `journal_effects WHERE state = 'done'`)
	})
}

func TestAProblemFromTheUpstreamsGuardIsNoAnswer(t *testing.T) {
	onWires(t, oneWire, "tools: {guarded: {key_from: note}}", func(t *testing.T, r *rig) {
		var refuse atomic.Bool
		mcp.AddTool(r.server, &mcp.Tool{Name: "guarded"}, func(_ context.Context, _ *mcp.CallToolRequest, args arguments) (*mcp.CallToolResult, any, error) {
			if refuse.Swap(false) {
				return &mcp.CallToolResult{IsError: true, Meta: mcp.Meta{"semel/problem": args.What}}, nil, nil
			}
			return saying("ran"), nil, nil
		})
		c := r.connect()
		for _, code := range []string{"held", "running", "unavailable", "failed", "caller_unknown", "not_sent"} {
			refuse.Store(true)
			c.keyed(code, "guarded", arguments{What: code}).wantProblem(t, code)
			c.keyed(code, "guarded", arguments{What: code}).wantFresh(t, "ran")
		}
		// Only its key makes it safe to send again.
		refuse.Store(true)
		c.keyed("first", "guarded", arguments{What: "held"}).wantProblem(t, "held")
		c.keyed("second", "guarded", arguments{What: "held"}).wantProblem(t, "held")
		c.call("guarded", arguments{What: "held"}).wantProblem(t, "held")
		c.keyed("first", "guarded", arguments{What: "held"}).wantFresh(t, "ran")
		// The upstream sees no key in either of these.
		for _, args := range []arguments{{What: "unavailable"}, {What: "unavailable", Note: "n"}} {
			refuse.Store(true)
			c.call("guarded", args).wantProblem(t, "held")
			c.call("guarded", args).wantProblem(t, "held")
		}
	})
}

func TestATimeoutHoldsTheCall(t *testing.T) {
	onWires(t, twoWires, "tools: {write: {timeout: 2s}}", func(t *testing.T, r *rig) {
		c := r.connect()
		c.call("write", slow).wantProblem(t, "held")
		c.call("write", slow).wantProblem(t, "held")
		r.wantRuns(1)
	})
}

func TestACallIsNotSentOnceARestartHasOutlastedItsTimeout(t *testing.T) {
	t.Parallel()
	r := newRig(t, overStdio, "tools: {write: {policy: write, timeout: 2s}}")
	c := r.connect()
	broken, _ := c.begin("write", slow)
	r.awaitRuns(1)
	started := make(chan struct{})
	r.mu.Lock()
	r.starting = started
	r.mu.Unlock()
	r.breakUpstream()
	testenv.Receive(t, "the broken call's answer", broken).wantProblem(t, "held")

	late, _ := c.begin("write", arguments{What: "late"})
	r.awaitRows(1, `journal_effects WHERE state = 'calling' AND created_at < now() - interval '2.5 s'`)
	close(started)
	testenv.Receive(t, "the late call's answer", late).wantProblem(t, "not_sent")
	c.call("write", arguments{What: "late"}).wantFresh(t, "run 2")
}

func TestNothingIsSentBlindWhilePostgresIsAway(t *testing.T) {
	onWires(t, twoWires, "", func(t *testing.T, r *rig) {
		link, err := wirefault.StartPostgres(r.database)
		must(t, err)
		t.Cleanup(link.Close)
		r.database = link.URL()

		link.Cut()
		c := r.connect()
		c.call("write", slow).wantProblem(t, "unavailable")
		c.call("zread", arguments{}).wantFresh(t, "run 1")
		link.Heal()

		answered, _ := c.begin("write", slow)
		r.awaitRuns(2)
		link.Cut()
		r.release()
		(<-answered).wantFresh(t, "run 2")
		c.call("write", slow).wantProblem(t, "unavailable")
		link.Heal()
		r.awaitRows(1, `gateway_requests WHERE state = 'answered'`)
		c.call("write", slow).wantFresh(t, "run 3")
	})
}

func TestAClientThatClosesWithItsAnswerHasNotLeft(t *testing.T) {
	onWires(t, []wire{overStdio, {"http", previous}}, "", func(t *testing.T, r *rig) {
		for i := range 3 {
			c := r.connect()
			c.call("write", arguments{}).wantFresh(t, fmt.Sprint("run ", i+1))
			_ = c.Close()
		}
	})
}

func TestManyCallsRunAtOnce(t *testing.T) {
	const calls = 200
	onWires(t, []wire{overStdio}, "", func(t *testing.T, r *rig) {
		r.flags = append(r.flags, "--lease", "1m")
		c := r.connect()
		var answers []<-chan answer
		for i := range 2 * calls {
			answered, _ := c.begin("write", arguments{What: fmt.Sprint(i % calls), Wait: true})
			answers = append(answers, answered)
			if i%50 == 49 {
				r.awaitRows(i+1, `gateway_requests`)
			}
		}
		r.release()
		for _, answered := range answers {
			if got := <-answered; got.problem != "" {
				t.Fatalf("got %+v", got)
			}
		}
		r.wantRuns(calls)
	})
}
