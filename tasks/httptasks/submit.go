package httptasks

import (
	"errors"
	"fmt"
	"mime"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/broker"
	"github.com/semel/semel/internal/message"
	"github.com/semel/semel/internal/message/subject"
	"github.com/semel/semel/internal/request"
	"github.com/semel/semel/internal/request/httpwait"
	"github.com/semel/semel/tasks"
)

// accepted is the body of a 202.
type accepted struct {
	Key string `json:"key"`
}

func (c *call) submit() *request.Problem {
	draft, problem := c.readTask()
	if problem != nil {
		return problem
	}
	verdict, problem := c.compare(draft.Payload)
	if problem != nil {
		return problem
	}
	// A repeat is published too: it keeps its key from being purged, and a consumer may have missed the first.
	if verdict == undecided {
		verdict, problem = c.askWorker(draft)
	} else {
		problem = c.publish(draft)
	}
	if problem != nil {
		return problem
	}
	// It is relative, so that it holds below any prefix, even one that a proxy has stripped.
	c.w.Header().Set("Location", "../tasks/"+escapeKey(c.key))
	if wait := preferredWait(c.r.Header, c.cfg.MaxWait); wait > 0 {
		return c.answerWithin(wait, draft, verdict)
	}
	return c.accept()
}

func (c *call) accept() *request.Problem {
	return respondJSON(c, http.StatusAccepted, accepted{c.key})
}

func escapeKey(key string) string {
	if key == "." || key == ".." {
		return strings.Repeat("%2E", len(key))
	}
	return url.PathEscape(key)
}

// readTask sets the key. Of the request's headers, only the expiry goes with the task.
func (c *call) readTask() (draft message.Draft, problem *request.Problem) {
	if err := subject.Check(c.subject); err != nil {
		return draft, badRequest("The %s.", err)
	}
	// Replies travel on inboxes, where a task could pass for one.
	if !c.allows(c.subject) || broker.IsInbox(c.cfg.JetStream.Conn(), c.subject) {
		return draft, &request.Problem{Code: request.CodeSubjectForbidden, Detail: fmt.Sprintf("The subject %s is not served here.", c.subject)}
	}
	if c.key, problem = c.headerKey(); problem != nil {
		return draft, problem
	}
	if c.key == "" {
		return draft, request.KeyMissing()
	}
	draft.Subject = c.subject
	expiry, expires, err := message.Expiry(c.r.Header)
	if err != nil {
		return draft, badRequest("The %s.", err)
	}
	if expires {
		draft.Header = http.Header{semel.HeaderExpires: {expiry.Format(time.RFC3339Nano)}}
	}
	if mediaType, _, _ := mime.ParseMediaType(c.r.Header.Get("Content-Type")); mediaType == typeBytes {
		draft.Payload, problem = c.readBody()
	} else {
		draft.Payload, problem = c.readJSON()
	}
	return draft, problem
}

// preferredWait reads the header of RFC 7240, by which what is not understood is ignored.
func preferredWait(header http.Header, most time.Duration) time.Duration {
	for preference := range strings.SplitSeq(strings.Join(header.Values("Prefer"), ","), ",") {
		preference, _, _ = strings.Cut(preference, ";")
		name, value, _ := strings.Cut(preference, "=")
		if !strings.EqualFold(strings.TrimSpace(name), "wait") {
			continue
		}
		seconds, err := strconv.ParseFloat(strings.Trim(value, " \t\""), 64)
		switch {
		case err != nil && !errors.Is(err, strconv.ErrRange):
			return 0
		case seconds >= most.Seconds():
			return most
		case seconds > 0:
			return time.Duration(seconds * float64(time.Second))
		}
		return 0
	}
	return 0
}

// answerWithin answers with the task's outcome if it has one in time, and otherwise with 202.
func (c *call) answerWithin(wait time.Duration, draft message.Draft, verdict likeness) (problem *request.Problem) {
	state := c.awaitOutcome(wait)
	settled := settles(state.Phase)
	// Another task may have taken the key meanwhile, and its outcome is not this one's.
	if verdict == unused && state.Phase != tasks.Unknown {
		verdict, problem = c.compare(draft.Payload)
	}
	if verdict == undecided && settled && problem == nil {
		verdict, problem = c.askWorker(draft)
	}
	switch {
	case problem != nil:
		return problem
	case !settled || verdict == undecided:
		return c.accept()
	case state.Phase != tasks.Done:
		return c.noResult(state)
	case state.Erased:
		return request.Erased()
	case len(state.Result) == 0:
		return c.respond(http.StatusOK, typeJSON, []byte("null"))
	case isJSON(state.Result):
		return c.respond(http.StatusOK, typeJSON, state.Result)
	}
	return c.respond(http.StatusOK, typeBytes, state.Result)
}

// awaitOutcome returns the last state that it has seen. A wait is only a preference, so it
// also ends if there are too many readers, the handler closes or Postgres fails.
func (c *call) awaitOutcome(wait time.Duration) tasks.State {
	state := tasks.State{Phase: tasks.Unknown}
	ctx, leave, admitted := c.becomeReader(wait)
	if !admitted {
		return state
	}
	defer leave()
	defer httpwait.NewLastingWriter(c.w, httpwait.Patience).Finish()
	for event, err := range c.client.Follow(ctx, c.key, "") {
		if err == nil && event.State != nil {
			state = *event.State
		}
		if settles(state.Phase) {
			break
		}
	}
	return state
}

// settles reports whether a task stays in a phase, unless a person acts.
func settles(phase tasks.Phase) bool {
	return phase == tasks.Done || phase == tasks.GivenUp || phase == tasks.Dead || phase == tasks.Held
}

func (c *call) noResult(state tasks.State) *request.Problem {
	why := state.Reason
	if shown := c.show(state).Error; shown != "" {
		why += ": " + shown
	}
	switch state.Phase {
	case tasks.Held:
		return &request.Problem{Code: request.CodeHeld, Detail: fmt.Sprintf(
			"The task is held until a person decides (%s). Ask again later with the same key; a new key could repeat what it has done.", why)}
	case tasks.Dead:
		return &request.Problem{Code: request.CodeFailed, Detail: fmt.Sprintf("The task is dead (%s), and runs again only if an operator redrives it.", why)}
	}
	return &request.Problem{Code: request.CodeGivenUp, Detail: fmt.Sprintf("The task was given up (%s), and has no result.", why)}
}
