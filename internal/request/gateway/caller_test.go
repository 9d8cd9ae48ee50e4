package gateway_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/journal"
	"github.com/semel/semel/internal/kit/digest"
	"github.com/semel/semel/internal/testing/testenv"
)

var ann, bob = identity{token: "secret-ann"}, identity{token: "secret-bob"}

func (a answer) wantRefusal(t *testing.T, code string, words ...string) {
	t.Helper()
	a.wantProblem(t, code)
	for _, word := range words {
		if !strings.Contains(a.text, word) {
			t.Fatalf("the refusal does not name %s: %s", word, a.text)
		}
	}
	if strings.Contains(a.text, "run 1") {
		t.Fatalf("the refusal shows the answer: %s", a.text)
	}
}

func TestAKeyIsNeitherSharedWithNorSentForACallerWhoLooksDifferent(t *testing.T) {
	onWires(t, twoWires, "", func(t *testing.T, r *rig) {
		first, second := r.connectAs(ann), r.connectAs(bob)
		differing := map[string]string{"http": "Authorization", "stdio": "SHOP_API_TOKEN"}[r.transport]
		first.keyed("k", "write", arguments{}).wantFresh(t, "run 1")
		second.keyed("k", "write", arguments{}).wantRefusal(t, "caller_differs", differing, "credentials")
		second.keyed("k", "write", arguments{What: "other"}).wantRefusal(t, "caller_differs")
		r.connectAs(ann).keyed("k", "write", arguments{}).wantShared(t, "run 1")

		first.strand("write", slow)
		second.call("write", slow).wantRefusal(t, "held", differing)
		second.keyed("new", "write", slow).wantRefusal(t, "held")
		r.wantRuns(2)
		r.awaitRows(0, `journal_effects e JOIN semel.gateway_calls c ON c.effect = e.id WHERE e::text || c::text || convert_from(input, 'UTF8') LIKE '%secret%'`)
	})
}

func TestAnotherCallersEqualCallWaitsAndIsThenSent(t *testing.T) {
	onWires(t, twoWires, "", func(t *testing.T, r *rig) {
		first, _ := r.connectAs(ann).begin("write", slow)
		r.awaitRuns(1)
		second, _ := r.connectAs(bob).begin("write", slow)
		r.awaitRows(1, `journal_effects WHERE deadline > first_sent_at + interval '2.9 s'`)
		r.wantRuns(1)
		r.release()
		(<-first).wantFresh(t, "run 1")
		(<-second).wantFresh(t, "run 2")
	})
}

func TestALostAnswerIsKeptForItsOwnCaller(t *testing.T) {
	onWires(t, twoWires, "", func(t *testing.T, r *rig) {
		first, second := r.connectAs(ann), r.connectAs(bob)
		first.lose("write", slow)
		second.call("write", slow).wantRefusal(t, "caller_differs", "an equal call has run")
		first.call("write", slow).wantReplay(t, "run 1")
		second.call("write", slow).wantFresh(t, "run 2")
	})
}

func TestAnotherCallersRepeatOfAMarkedToolIsHeld(t *testing.T) {
	onWires(t, oneWire, "tools: {write: {policy: replay}}", func(t *testing.T, r *rig) {
		first, second := r.connectAs(ann), r.connectAs(bob)
		first.call("write", arguments{}).wantFresh(t, "run 1")
		second.call("write", arguments{}).wantRefusal(t, "held")
		r.operate("approve", second.call("write", arguments{}).reference(), "--yes")
		second.call("write", arguments{}).wantFresh(t, "run 2")
		first.call("write", arguments{}).wantReplay(t, "run 1")
		second.call("write", arguments{}).wantReplay(t, "run 2")
	})
}

// counting is an upstream that numbers its answers, and turns away the token "expired".
func counting() http.HandlerFunc {
	var runs atomic.Int64
	return func(w http.ResponseWriter, req *http.Request) {
		if req.Header.Get("Authorization") == "expired" {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		_, _ = io.WriteString(w, fmt.Sprintf(`{"jsonrpc":"2.0","id":1,"result":{"content":[{"type":"text","text":"run %d"}]}}`, runs.Add(1)))
	}
}

// wantUnderKey posts a call with a key, and looks for a text in the response.
func wantUnderKey(t *testing.T, url, key, want string, header ...string) {
	t.Helper()
	if status, body := post(t, url, callBody(1, `{},"_meta":{"semel/idempotency-key":"`+key+`"}`), header...); !strings.Contains(fmt.Sprint(status, body), want) {
		t.Errorf("key %s with %v: got %d %s, want %s", key, header, status, body, want)
	}
}

func TestAnyHeaderButThoseOfOneTryTellsCallersApart(t *testing.T) {
	_, url := scripted(t, counting())
	wantUnderKey(t, url, "k", "401", "Authorization", "expired")
	wantUnderKey(t, url, "k", "run 1", "Authorization", "renewed")
	wantUnderKey(t, url, "k", "run 1", "Authorization", "renewed", "Traceparent", "a", "X-Request-Id", "b", "Mcp-Session-Id", "c")
	for _, name := range []string{"X-Tenant", "X-Forwarded-User", "Cookie"} {
		wantUnderKey(t, url, "k", "differ in "+name, "Authorization", "renewed", name, "bob")
	}
}

func TestTheOwnersWordOnCallersAloneCounts(t *testing.T) {
	r, unset := scripted(t, counting())
	_, url := listen(t, r.env.Environ(), append([]string{"mcp", "--upstream", r.address},
		configured(t, "{credentials: [X-User], tools: {write: {policy: write}}}")...)...)
	wantUnderKey(t, url, "k", "run 1")
	wantUnderKey(t, url, "k", "run 2", "X-User", "ann", "Authorization", "old")
	wantUnderKey(t, url, "k", "run 2", "X-User", "ann", "Authorization", "new")
	wantUnderKey(t, url, "k", "run 3", "X-User", "bob", "Authorization", "new")

	// The setting that a refusal asks for does not make the refused call a new one.
	wantUnderKey(t, unset, "before", "run 4", "X-User", "ann", "Authorization", "old")
	wantUnderKey(t, url, "before", "run 4", "X-User", "ann", "Authorization", "new")
	wantUnderKey(t, url, "before", "run 5", "X-User", "bob", "Authorization", "old")
	wantUnderKey(t, url, "before", "caller_differs")
}

func TestACallOfSchemaVersion2BelongsToItsGuessedCaller(t *testing.T) {
	r, url := scripted(t, counting())
	wantUnderKey(t, url, "k", "run 1", "Authorization", "old")
	r.awaitRows(1, `gateway_requests WHERE state = 'answered'`)
	var name string
	must(t, r.env.Pool.QueryRow(t.Context(), `SELECT name FROM semel.journal_effects`).Scan(&name))
	scope := digest.Hex("semel/principal/v1", "authorization=old")
	r.env.Exec(`DELETE FROM semel.gateway_calls`)
	r.env.Exec(`UPDATE semel.journal_effects SET scope = $1, id = $2`, scope, journal.EffectID(name, scope, "k", "given").Arg())

	wantUnderKey(t, url, "k", "run 1", "Authorization", "old")
	wantUnderKey(t, url, "k", "caller_differs", "Authorization", "new")
	wantUnderKey(t, url, "k", "caller_differs")
}

func TestAKeyIsNotSentAgainWhenItsServerHasMoved(t *testing.T) {
	r, url := scripted(t, counting())
	wantUnderKey(t, url, "k", "run 1")
	var name string
	must(t, r.env.Pool.QueryRow(t.Context(), `SELECT name FROM semel.journal_effects`).Scan(&name))
	for given, want := range map[string]string{"": "--name " + name, name: "run 1", "another server": "run 2"} {
		_, moved := listen(t, r.env.Environ(), append(r.flags, "--upstream", r.address+"/moved", "--name", given)...)
		wantUnderKey(t, moved, "k", want)
	}
}

func TestTheServerDoesNotGetTheWayIntoSemelsDatabase(t *testing.T) {
	t.Parallel()
	database := testenv.New(t).DatabaseURL
	for want, environ := range map[string][]string{
		"[]":       {"DATABASE_URL=" + database},
		"[theirs]": {"SEMEL_DATABASE_URL=" + database, "DATABASE_URL=theirs"},
	} {
		gateway := testenv.Start(t, process.Options{Path: semelProgram(t), Env: environ, Stdin: strings.NewReader(""),
			Args: []string{"mcp", "--", "/bin/sh", "-c", `echo "[$DATABASE_URL$SEMEL_DATABASE_URL]"; read end`}})
		if testenv.Wait(t, gateway); !strings.Contains(gateway.Stderr(), want) {
			t.Errorf("want the server to see %s:\n%s", want, gateway.Stderr())
		}
	}
}
