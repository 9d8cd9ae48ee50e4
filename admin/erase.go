package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// ErrUnfinished means that [Admin.Erase] found work which still needs its data.
var ErrUnfinished = errors.New("unfinished work")

// EraseRequest says whose data to erase. It needs one of Key, Root and WholeScope.
type EraseRequest struct {
	// Scope is the scope of the key or the root. The default is the empty one.
	Scope string
	// Key selects one key, in every consumer and at every hop.
	Key string
	// Root selects a key, usually an entry point's, and all that descend from it.
	Root string
	// WholeScope selects every key of Scope, which must not be empty.
	WholeScope bool

	// DeleteMessages also deletes from their streams the messages that the outbox
	// remembers sending, or that an earlier erasure left there. It needs [Config.JetStream].
	DeleteMessages bool
	// DryRun reports what would be erased, and changes nothing.
	DryRun bool
	// Preview is the result of a dry run. Nothing is erased if there is now more to erase than it showed.
	Preview *Erasure
	// Actor is required, and Note says why. Both stay in the audit for good.
	Actor, Note string
}

// Erasure is what [Admin.Erase] did, or would do.
type Erasure struct {
	DryRun bool `json:"dry_run"`
	// Found is false if Semel has no record of the key, root or scope.
	Found bool `json:"found"`
	// Rows counts the rows that held data, by table.
	Rows map[string]int64 `json:"rows"`
	// Unfinished names up to 100 tasks, effects or messages that must end before their
	// data can be erased.
	Unfinished []Target `json:"unfinished"`
	// Messages are the messages that the selected tasks sent, as far as the outbox
	// remembers them.
	Messages []StreamMessage `json:"messages"`
	// Unreached describes the places that Erase cannot reach, where the data may still be.
	Unreached []string `json:"unreached"`
}

// StreamMessage is a message's place in a stream.
type StreamMessage struct {
	Stream   string `json:"stream"`
	Sequence uint64 `json:"sequence"`
	Subject  string `json:"subject"`
	// Gone is set if it was deleted, or the stream no longer had it.
	Gone bool `json:"gone"`
}

func (a *Admin) unreached(report *erasureReport) []string {
	places := []string{
		"Messages that producers published themselves, those that the outbox no longer remembers, and copies in mirrors and other streams.",
		"Keys, scopes, subjects, names, labels and fingerprints, which stay so that a duplicate does not run again.",
		"Your own tables, providers' records, logs and traces.",
		"Postgres's old row versions until they are vacuumed, its write-ahead log, and backups.",
	}
	for _, other := range report.callsElsewhere {
		places = append(places, fmt.Sprintf("Calls that these tasks made under the key %q of scope %q. Other tasks may share them, so erase that key by itself.",
			other.Key, other.Scope))
	}
	if a.js == nil && len(report.sent) > 0 {
		places = append(places, "Tasks that the sent messages have yet to start. Without the broker, Semel cannot tell if there are any.")
	}
	return places
}

// Erase removes the payloads, results, memos, inputs, outputs and error texts of
// finished work. It keeps what stops a duplicate from running again, and such a
// duplicate gets semel.ErrErased in place of the result.
//
// If any selected work is unfinished, Erase changes nothing in Postgres, and
// returns [ErrUnfinished] with a report that names the work. After any error it
// is safe to call again. A child or a handoff that is still in its stream is
// noticed only with [Config.JetStream].
func (a *Admin) Erase(ctx context.Context, r EraseRequest) (*Erasure, error) {
	if err := r.check(a.js != nil); err != nil {
		return nil, err
	}
	ctx, cancel := a.bounded(ctx, selectionFactor)
	defer cancel()
	erasure, err := a.erase(ctx, r)
	if err == nil && len(erasure.Unfinished) > 0 {
		first := erasure.Unfinished[0]
		err = fmt.Errorf("%w: key %q has %s, which is %s; let it finish, or settle it", ErrUnfinished, first.Key, first.What, first.State)
	}
	return erasure, a.failed(ctx, "erase", err)
}

func (a *Admin) erase(ctx context.Context, r EraseRequest) (*Erasure, error) {
	selection, err := a.selectForErasure(ctx, r)
	if err != nil {
		return nil, err
	}
	var preview *erasureReport
	// A task that ends before the preview sees it may have children that the selection lacks.
	for grown := true; grown; {
		preview, err = previewErasure(ctx, a.db, selection)
		if err == nil && a.js != nil && len(preview.Unfinished) == 0 {
			preview.Unfinished, err = a.unreadMessages(ctx, r, preview.sent)
		}
		if err != nil {
			return nil, err
		}
		if len(preview.Unfinished) > 0 {
			return a.conclude(r, preview, nil), nil
		}
		again, err := a.selectForErasure(ctx, r)
		if err != nil {
			return nil, err
		}
		grown = selection.add(again.Keys)
	}
	if r.DryRun || !preview.found() {
		return a.conclude(r, preview, nil), nil
	}
	if err := r.Preview.covers(preview); err != nil {
		return nil, err
	}
	selection.shown = r.Preview
	var gone map[string]bool
	if r.DeleteMessages {
		gone, err = a.deleteMessages(ctx, preview.sent)
	}
	if err != nil {
		return nil, err
	}
	report, err := eraseData(ctx, a.db, selection, slices.Collect(maps.Keys(gone)), r.auditEntry())
	if err != nil {
		return nil, err
	}
	return a.conclude(r, report, gone), nil
}

func (a *Admin) selectForErasure(ctx context.Context, r EraseRequest) (selection erasureSelection, err error) {
	selection.Scope = r.Scope
	switch {
	case r.Key != "":
		selection.Keys = []string{r.Key}
	case r.Root != "":
		selection.Keys, err = keysUnder(ctx, a.db, r.Scope, r.Root)
	}
	return selection, err
}

// covers refuses a report that has more than the preview e. With no preview it refuses none.
func (e *Erasure) covers(report *erasureReport) error {
	if e == nil {
		return nil
	}
	for table, rows := range report.Rows {
		if rows > e.Rows[table] {
			return fmt.Errorf("%s has more to erase than the preview showed, so nothing was erased; look at it again", table)
		}
	}
	shown := map[StreamMessage]bool{}
	for _, m := range e.Messages {
		shown[m] = true
	}
	if slices.ContainsFunc(report.sent, func(m sentCopy) bool { return !shown[m.StreamMessage] }) {
		return errors.New("a message has been sent since the preview, so nothing was erased; look at it again")
	}
	return nil
}

// conclude adds to a report what Postgres does not tell.
func (a *Admin) conclude(r EraseRequest, report *erasureReport, gone map[string]bool) *Erasure {
	report.DryRun, report.Found, report.Unreached = r.DryRun, report.found(), a.unreached(report)
	for _, m := range report.sent {
		m.Gone = gone[m.ID]
		report.Messages = append(report.Messages, m.StreamMessage)
	}
	return &report.Erasure
}

func (r EraseRequest) check(hasBroker bool) error {
	selectors := 0
	for _, given := range []bool{r.Key != "", r.Root != "", r.WholeScope} {
		if given {
			selectors++
		}
	}
	switch {
	case selectors != 1:
		return invalid("erase needs exactly one of a key, a root and a whole scope")
	case r.WholeScope && r.Scope == "":
		return invalid("the empty scope cannot be erased whole, since it has every task that was given none")
	case r.DeleteMessages && !hasBroker:
		return invalid("deleting messages needs the broker, and none is configured")
	case strings.TrimSpace(r.Actor) == "" && !r.DryRun:
		return invalid("erase needs an actor, for the audit")
	}
	return cmp.Or(checkText("scope", r.Scope), checkText("key", r.Key), checkText("root", r.Root), checkText("actor", r.Actor), checkText("note", r.Note))
}

func (r EraseRequest) auditEntry() schema.AuditRecord {
	detail := "erased the key"
	switch {
	case r.Root != "":
		detail = "erased the key and its descendants"
	case r.WholeScope:
		detail = "erased the whole scope"
	}
	if r.DeleteMessages {
		detail += ", with the messages in streams"
	}
	if r.Note != "" {
		detail += ": " + r.Note
	}
	return schema.AuditRecord{Actor: text.Safe(r.Actor), Target: pg.NewToken(), Scope: r.Scope, Key: cmp.Or(r.Key, r.Root), Detail: detail}
}
