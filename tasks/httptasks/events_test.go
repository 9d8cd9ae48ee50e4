package httptasks

import (
	"context"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/semel/semel/consumer"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/testing/testenv"
	"github.com/semel/semel/progress"
)

func TestAConversationAcrossTwoServers(t *testing.T) {
	r := newRig(t)
	r.post("/submit/tasks.talk", "{}", key, "k").want(202)
	events := r.follow("/tasks/k/events")
	events.until("state", `"unknown"`)
	const chat = "/tasks/k/messages/chat"
	r.post(chat, `"one\n\nevent: result"`).refused(400, request.CodeKeyMissing)
	r.post(chat, `"one\n\nevent: result"`, key, "m1").receipt("stored")
	r.post(chat, `"one\n\nevent: result"`, key, `"m1"`).receipt("duplicate")
	r.post(chat, `"other"`, key, "m1").receipt("conflict")
	r.get("/tasks/k").want(200, `"unread"`)
	r.work()
	heard := events.until("progress", `"index":0,"value":"one\n\nevent: result"`)

	other := r.another(nil, nil)
	r.handler.Close()
	for e, more := events.nextEvent(); more; e, more = events.nextEvent() {
		if e.name != "state" {
			t.Fatalf("at the close came %v", e)
		}
	}
	other.post(chat, `"bye"`, key, "m2").receipt("stored", "delivered")
	other.follow("/tasks/k/events?last_event_id="+heard.id).until("progress", `"index":1,"value":"bye"`)
	events = other.follow("/tasks/k/events?last_event_id=stale", "Last-Event-ID", heard.id)
	events.until("progress", `"index":1,"value":"bye"`)
	other.get("/tasks/k/events", "Last-Event-ID", "no id").refused(400, request.CodeBadRequest, "Last-Event-ID")

	events.until("state", `"signals":["stars"]`)
	other.post("/tasks/k/signals/stars", `"five"`).refused(400, request.CodeBadRequest, "stars")
	other.post("/tasks/k/signals/stars", "5", key, "s1").receipt("delivered")
	other.post("/tasks/k/signals/stars", "5", key, "s1").receipt("duplicate")
	events.until("result", `"result":5`)
	events.ends()
}

func TestACancelEndsTheStream(t *testing.T) {
	r := newRig(t)
	r.work()
	r.post("/submit/tasks.talk", "{}", key, "k").want(202)
	events := r.follow("/tasks/k/events")
	events.until("state", `"waiting"`)
	r.post("/tasks/k/cancel", "reason=no").refused(400, request.CodeBadRequest)
	r.post("/tasks/k/cancel", `{"reason":"left\u0000"}`).receipt("delivered")
	r.post("/tasks/k/cancel", "").receipt("duplicate", "late")
	events.until("result", `"reason":"cancelled"`)
	events.ends()
}

func TestStreamsAndWaitsOutlastTheServersTimeouts(t *testing.T) {
	first := newRig(t)
	r := first.another(nil, func(h *Handler, s *http.Server) { h.heartbeat, s.WriteTimeout = 10*time.Millisecond, time.Nanosecond })
	events := r.follow("/tasks/k/events")
	for range 3 {
		events.until("", "heartbeat")
	}
	r.post("/submit/tasks.nothing", "{}", key, "k", "Prefer", "wait=0.05").want(202)
	first.work()
	events.until("result", `"done"`)
}

func TestReadersAreBounded(t *testing.T) {
	r := newRig(t).another(func(c *Config) { c.MaxReaders, c.MaxWait = 1, time.Hour }, nil)
	events := r.follow("/tasks/k/events")
	r.get("/tasks/k/events").refused(503, request.CodeOverloaded, "readers")
	r.post("/submit/tasks.echo", "{}", key, "k", "Prefer", "wait=3600").want(202)
	r.get("/tasks/k").want(200)
	must(t, events.body.Close())
	r.awaitFreePlace()

	waited := make(chan answer, 1)
	go func() { waited <- r.post("/submit/tasks.echo", "{}", key, "k", "Prefer", "wait=3600") }()
	testenv.Eventually(t, "the second task", func() bool { return len(r.Messages("TASKS")) == 2 })
	r.handler.Close()
	testenv.Receive(t, "the end of the wait", waited).want(202)
}

func (r *rig) awaitFreePlace() {
	r.t.Helper()
	testenv.Eventually(r.t, "a reader's place to be free", func() bool { return r.handler.readers.TryAcquire(1) })
	r.handler.readers.Release(1)
}

func TestAReaderThatStopsReadingLosesItsPlace(t *testing.T) {
	first := newRig(t)
	r := first.another(func(c *Config) { c.MaxReaders = 1 }, func(h *Handler, s *http.Server) {
		h.writePatience = 200 * time.Millisecond
		s.ConnState = func(c net.Conn, _ http.ConnState) { _ = c.(*net.TCPConn).SetWriteBuffer(4096) }
	})
	r.work(func(w *consumer.Worker) {
		consumer.HandleLong(w, "tasks.loud", func(ctx context.Context, task *consumer.LongTask[struct{}]) (int, error) {
			for range 40 {
				if err := progress.Write(ctx, "noise", strings.Repeat("x", 50_000)); err != nil {
					return 0, err
				}
			}
			return talk(ctx, task) // So the stream has no end of its own.
		})
	})
	conn, err := net.Dial("tcp", r.server.Listener.Addr().String())
	must(t, err)
	defer conn.Close()
	must(t, conn.(*net.TCPConn).SetReadBuffer(4096))
	_, err = conn.Write([]byte("GET " + prefix + "/tasks/k/events HTTP/1.1\r\nHost: test\r\n\r\n"))
	must(t, err)
	_, err = conn.Read(make([]byte, 1))
	must(t, err)
	first.post("/submit/tasks.loud", "{}", key, "k").want(202)
	r.awaitFreePlace()
}
