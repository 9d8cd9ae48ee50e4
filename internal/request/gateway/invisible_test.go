package gateway_test

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/semel/semel/internal/testing/testenv"
)

// These tests play a generated session twice, directly and through the gateway, and
// compare the bytes that each side saw. The gateway's own requests for the list of
// tools, and the ids of a write's events, are all that may differ.

const (
	sessions, bursts = 4, 12
	toolList         = `{"tools":[{"name":"write"},{"name":"read","annotations":{"readOnlyHint":true}}]}`
)

// session generates a client's messages. Each request carries what the server is to do with it.
type session struct {
	*rand.Rand
	stringIDs bool
	count     int
}

// play is the server's part in one request.
type play struct {
	Before []string `json:"before"`
	Reply  string   `json:"reply"` // Empty for none.
	Status int      `json:"status"`
	Stream bool     `json:"stream"`
}

func newSession(seed uint64) *session {
	return &session{Rand: rand.New(rand.NewPCG(seed, 0)), stringIDs: seed%2 == 1}
}

func (s *session) pick(of ...string) string { return of[s.IntN(len(of))] }

func (s *session) id() string {
	if s.count++; s.stringIDs {
		return fmt.Sprintf(`"%s%d"`, s.pick("", "a ", `\u00e9`), s.count)
	}
	return fmt.Sprint(s.count - 1)
}

func (s *session) play() play {
	p := play{Status: http.StatusOK, Stream: s.IntN(2) == 0, Reply: s.pick(
		`"result":{"z":9007199254740993, "content":[{"type":"text","text":"<&>\u2028"}]}`, `"result":{"content":[],"isError":true}`,
		`"error":{"code":-32602,"message":"no","data":[1.0]}`, `"error":{"message":"broken","code":-32603}`,
		`"result":{"resultType":"input_required","requestState":"s"}`,
	)}
	for range s.IntN(3) {
		p.Before = append(p.Before, s.pick(
			fmt.Sprintf(`{"jsonrpc":"2.0","method":"notifications/progress","params":{"progress":%d}}`, s.count),
			fmt.Sprintf(`{"jsonrpc":"2.0","id":%d,"method":"roots/list"}`, s.count), // The server counts its own ids.
			`{"method":"notifications/tools/list_changed","jsonrpc":"2.0"}`,
		))
	}
	return p
}

func (s *session) request(id, what string, p play) string {
	arguments, _ := json.Marshal(map[string]any{"play": p, "n": s.count})
	if what != "write" && what != "read" {
		return fmt.Sprintf(`{"jsonrpc":"2.0","id":%s,"method":%q,"params":{"arguments":%s}}`, id, what, arguments)
	}
	meta := s.pick("", `,"_meta":{"progressToken":1e0}`, fmt.Sprintf(`,"_meta":{"semel/idempotency-key":"%d"}`, s.Uint64()))
	return fmt.Sprintf(`{"params":{"name":%q, "arguments":%s%s},"method":"tools/call","id":%s,"jsonrpc":"2.0"}`, what, arguments, meta, id)
}

// burst returns messages that are sent together.
func (s *session) burst() (messages []string) {
	messages = append(messages, s.pick(`{"jsonrpc":"2.0","id":1,"result":{"roots":[]}}`, s.request(s.id(), "ping", s.play())))
	cancel := func(id string) string {
		return `{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":` + id + `}}`
	}
	for range 2 + s.IntN(6) {
		switch id := s.id(); s.IntN(10) {
		case 0:
			messages = append(messages, s.request(id, s.pick("read", "resources/read"), play{Status: http.StatusAccepted}), cancel(id))
		case 1:
			messages = append(messages, s.pick(cancel(id), `{"jsonrpc":"2.0","method":"notifications/roots/list_changed"}`))
		default:
			messages = append(messages, s.request(id, s.pick("write", "write", "write", "read", "prompts/get", "tools/list"), s.play()))
		}
	}
	return messages
}

// transcript is what one side has seen.
type transcript struct {
	mu   sync.Mutex
	seen []string
}

func (tr *transcript) add(format string, args ...any) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	tr.seen = append(tr.seen, fmt.Sprintf(format, args...))
}

func (tr *transcript) lines() []string {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	return slices.Clone(tr.seen)
}

// respond returns what the server does with a message, and whether that is one of the session's.
// Like some real ones, the server ignores a request whose id is not of its one type.
func (s *session) respond(message []byte) (p play, clients bool) {
	var m struct {
		ID     json.RawMessage
		Method string
		Params struct{ Arguments struct{ Play *play } }
	}
	_ = json.Unmarshal(message, &m)
	given := m.Params.Arguments.Play
	switch {
	case m.ID == nil || m.Method == "" || m.ID[0] == '"' != s.stringIDs:
		return play{Status: http.StatusAccepted}, true
	case given == nil:
		p = play{Status: http.StatusOK, Reply: `"result":` + toolList}
	default:
		p = *given
	}
	if p.Reply != "" {
		p.Reply = fmt.Sprintf(`{%s, "id":%s,"jsonrpc":"2.0"}`, p.Reply, m.ID)
	}
	return p, given != nil
}

func compareSessions(t *testing.T, w wire, run func(r *rig, s *session, through bool) (client, server *transcript)) {
	t.Parallel()
	for seed := range uint64(sessions) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			r := newRig(t, w, "")
			client, server := run(r, newSession(seed), false)
			guardedClient, guardedServer := run(r, newSession(seed), true)
			for side, both := range map[string][2][]string{"client": {client.lines(), guardedClient.lines()}, "server": {server.lines(), guardedServer.lines()}} {
				want, got := append(both[0], "the end"), append(both[1], "the end")
				for i := range want {
					if got[i] != want[i] {
						t.Fatalf("at place %d, the %s saw\n%s\nand without the gateway\n%s", i, side, got[i], want[i])
					}
				}
			}
			if writes := r.env.Count(`SELECT count(*) FROM semel.journal_effects`); writes < bursts {
				t.Errorf("only %d writes were recorded", writes)
			}
		})
	}
}

// peer is the client's end of a program that speaks stdio.
type peer struct {
	*exec.Cmd
	in  io.WriteCloser
	out *bufio.Reader
}

func startPeer(t testing.TB, environ []string, command ...string) peer {
	cmd := exec.Command(command[0], command[1:]...)
	in, err := cmd.StdinPipe()
	must(t, err)
	out, theirs, err := os.Pipe()
	must(t, err)
	cmd.Env, cmd.Stdout = environ, theirs
	must(t, cmd.Start())
	must(t, theirs.Close())
	must(t, out.SetReadDeadline(time.Now().Add(2*testenv.Timeout)))
	t.Cleanup(func() { _, _, _ = cmd.Process.Kill(), cmd.Wait(), out.Close() })
	return peer{cmd, in, bufio.NewReader(out)}
}

// startScripted starts a server for stdio whose part is script, with or without a gateway before it.
func (r *rig) startScripted(through bool, script func(net.Conn)) peer {
	r.mu.Lock()
	r.script = script
	r.mu.Unlock()
	command := []string{testenv.Build(r.t, "./testdata/bridge"), r.address, "quiet"}
	if through {
		command = slices.Concat([]string{semelProgram(r.t)}, r.flags, []string{"--"}, command)
	}
	return startPeer(r.t, r.env.Environ(), command...)
}

func (p peer) send(t testing.TB, lines ...string) {
	t.Helper()
	_, err := io.WriteString(p.in, strings.Join(lines, "\n")+"\n")
	must(t, err)
}

func (p peer) receive(t testing.TB) string {
	t.Helper()
	line, err := p.out.ReadString('\n')
	must(t, err)
	return line
}

func TestASessionOverStdioIsTheSameThroughTheGateway(t *testing.T) {
	compareSessions(t, overStdio, func(r *rig, s *session, through bool) (client, server *transcript) {
		client, server = new(transcript), new(transcript)
		ended := make(chan struct{})
		p := r.startScripted(through, func(conn net.Conn) {
			defer close(ended)
			for lines := bufio.NewScanner(conn); lines.Scan(); {
				do, clients := s.respond(lines.Bytes())
				if clients {
					server.add("%s", lines.Text())
				}
				for _, line := range slices.DeleteFunc(append(do.Before, do.Reply), func(line string) bool { return line == "" }) {
					_, _ = fmt.Fprintln(conn, line)
				}
			}
		})
		for range bursts {
			p.send(r.t, append(s.burst(), s.request(s.id(), "resources/list", play{Reply: `"result":"last of its burst"`}))...)
			for line := ""; !strings.Contains(line, "last of its burst"); {
				line = p.receive(r.t)
				client.add("%s", line)
			}
		}
		must(r.t, p.in.Close())
		rest, err := io.ReadAll(p.out)
		client.add("%q, %v, and the exit %v", rest, err, p.Wait())
		testenv.Receive(r.t, "the server's end", ended)
		return client, server
	})
}

var eventID = regexp.MustCompile(`(?m)^id: .*\n`)

func TestASessionOverHTTPIsTheSameThroughTheGateway(t *testing.T) {
	compareSessions(t, overHTTP, func(r *rig, s *session, through bool) (client, server *transcript) {
		client, server = new(transcript), new(transcript)
		r.mu.Lock()
		r.intercept = func(w http.ResponseWriter, req *http.Request) bool {
			body, _ := io.ReadAll(req.Body)
			do, clients := s.respond(body)
			if req.Header.Del("Connection"); clients {
				server.add("%s %s %v %s", req.Method, req.URL, req.Header, body)
			}
			serveScripted(w, req, do, len(body))
			return true
		}
		r.mu.Unlock()
		url := r.address
		if through {
			_, url = listen(r.t, r.env.Environ(), append(r.flags, "--upstream", r.address)...)
		}
		exchange := func(method, body string) {
			req, err := http.NewRequestWithContext(r.t.Context(), method, url, strings.NewReader(body))
			must(r.t, err)
			req.Header = http.Header{"Mcp-Session-Id": {"s"}, "User-Agent": nil, "X-Own": {"a", "b"}, "X-Request-Id": {s.pick("401", "404", "429", "", "", "", "", "", "", "")}}
			resp, err := bearer("").RoundTrip(req)
			must(r.t, err)
			defer resp.Body.Close()
			answer, err := io.ReadAll(resp.Body)
			for _, framing := range []string{"Date", "Content-Length"} {
				resp.Header.Del(framing)
			}
			client.add("%d %v %q %v", resp.StatusCode, resp.Header, eventID.ReplaceAll(answer, []byte("id\n")), err)
		}
		for range bursts {
			for _, message := range s.burst() {
				exchange(http.MethodPost, message)
			}
			exchange(s.pick(http.MethodGet, http.MethodDelete), "")
		}
		return client, server
	})
}

// serveScripted writes a play, in the style of events that variant picks.
func serveScripted(w http.ResponseWriter, req *http.Request, do play, variant int) {
	w.Header().Set("X-Own", "c")
	var refusal int
	if _, err := fmt.Sscan(req.Header.Get("X-Request-Id"), &refusal); err == nil && do.Reply != "" && !strings.Contains(do.Reply, toolList) {
		w.Header().Set("Www-Authenticate", "Bearer")
		http.Error(w, "turned away", refusal)
		return
	}
	if !do.Stream {
		w.Header().Set("Content-Type", "application/json; charset=utf-8")
		w.WriteHeader(do.Status)
		_, _ = io.WriteString(w, do.Reply)
		return
	}
	w.Header().Set("Content-Type", "text/event-stream")
	styles := []string{"data: %s\n\n", "event: message\r\nid: 7\r\ndata:%s\r\n\r\n", "event: ping\ndata: alive\n\n: a comment\nretry: 5\ndata: %s\nother: field\n\n"}
	for i, message := range append(do.Before, do.Reply) {
		_, _ = fmt.Fprintf(w, styles[(variant+i)%len(styles)], message)
		_ = http.NewResponseController(w).Flush()
	}
}

func TestAnIdThatIsUsedAgainAfterACancellationGetsItsOwnAnswer(t *testing.T) {
	t.Parallel()
	r := newRig(t, overStdio, "tools: {write: {policy: write}}")
	p := r.startScripted(true, func(conn net.Conn) {
		var first, second struct{ ID int }
		decoder := json.NewDecoder(conn)
		_ = decoder.Decode(&first)
		_, _ = fmt.Fprintln(conn, `{"jsonrpc":"2.0","method":"notifications/progress"}`)
		_ = decoder.Decode(&second)
		_, _ = fmt.Fprintf(conn, `{"jsonrpc":"2.0","id":%d,"result":{"of":"write"}}`+"\n"+`{"jsonrpc":"2.0","id":%d,"result":{"of":"ping"}}`+"\n", first.ID, second.ID)
	})
	p.send(t, callBody(1, `{}`))
	p.receive(t)
	p.send(t, `{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":1}}`, `{"jsonrpc":"2.0","id":1,"method":"ping"}`)
	if got := p.receive(t); !strings.Contains(got, `"id":1,`) || !strings.Contains(got, "ping") {
		t.Errorf("got %s", got)
	}
	r.awaitRows(1, `journal_effects WHERE state = 'done' AND position('write' IN output) > 0`)
}
