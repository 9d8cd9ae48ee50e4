package journal

import (
	"bytes"
	"context"
	"fmt"
	"sync"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
)

// requests tells apart the memos that share a name, as the requests of a loop that an SDK owns do.
//
// A request that begins alone is named by its place: "name", "name #2". One that begins beside
// another has no place that a later run could keep to, so it is named by its question:
// "name @hash #1". A rerun looks for its question among both kinds. Only then does it take
// the next place, which allows for a prompt that has the time in it.
type requests struct {
	mu     sync.Mutex
	byName map[seriesKey]*namesakes
}

// namesakes is the requests of one run under one name.
type namesakes struct {
	id   semel.Identity
	name string
	// last is the highest place that has been answered.
	last int
	// taken has the names that have been answered or are being asked.
	taken    map[string]bool
	underWay map[*modelRequest]bool
	// misgiven has, by their questions, the stored answers that have gone to other questions.
	misgiven map[string]pg.ID
}

type modelRequest struct {
	name string
	// place is 0 if it is named by its question.
	place      int
	overlapped bool
}

// asked is what a stored memo has answered.
type asked struct {
	question []byte
	// overlapped is set if other requests were under way beside it, so that its place says nothing.
	overlapped bool
}

// RememberNext is Remember for one of several memos that have the same name.
func (r *Run) RememberNext(ctx context.Context, memo Memo) error {
	if r.isTask() {
		if err := r.load(ctx); err != nil {
			return err
		}
	}
	r.awaitCancelled(ctx) // One of them may have this request's place.
	all, request, err := r.beginRequest(ctx, memo)
	if err != nil {
		r.setBlock(block{step: pg.NewToken(), scope: all.id.Scope, key: all.id.Key, err: err})
		return err
	}
	answered, read := false, memo.Read
	defer func() { r.requests.end(all, request, answered) }()
	memo.Name, memo.Read = request.name, func(stored []byte) error {
		answered = true
		return read(stored)
	}
	memo.overlapped = func() bool {
		r.requests.mu.Lock()
		defer r.requests.mu.Unlock()
		return request.overlapped
	}
	return r.Remember(ctx, memo)
}

func (r *Run) beginRequest(ctx context.Context, memo Memo) (*namesakes, *modelRequest, error) {
	r.requests.mu.Lock()
	defer r.requests.mu.Unlock()
	all := r.requests.under(seriesKey{semel.FromContext(ctx), memo.Name, frameOf(ctx).place()})
	request := all.at(all.last + 1)
	// With no journal to search, requests that overlap get the same name, and are refused.
	if memo.Question != nil && r.isOwn(all.id.Scope, all.id.Key, all.id.Hop) {
		if request = r.find(ctx, all, memo.Question); request == nil {
			return all, nil, halt{semel.Definite(fmt.Errorf("semel: memo %s of key %q: the stored answer to this request has gone to another; "+
				"give a new request, or one that may come first, a name of its own", memo.Name, all.id.Key))}
		}
	}
	for other := range all.underWay {
		other.overlapped, request.overlapped = true, true
	}
	all.taken[request.name], all.underWay[request] = true, true
	return all, request, nil
}

// find names a request. It returns nil if this run has given its answer to another.
func (r *Run) find(ctx context.Context, all *namesakes, question []byte) *modelRequest {
	idOf := func(request *modelRequest) pg.ID { return MemoID(r.Consumer, all.id, request.name) }
	byQuestion, byPlace := all.asking(question), all.at(all.last+1)
	if _, stored := r.recall.askedBy(idOf(byQuestion)); stored || r.replay.hasFixed(idOf(byQuestion), frameOf(ctx).place()) {
		return byQuestion
	}
	next, nextIsStored := r.recall.askedBy(idOf(byPlace))
	if bytes.Equal(next.question, question) && !all.taken[byPlace.name] {
		return byPlace
	}
	for place, anywhere := 1, r.recall.hasAnswerTo(question); anywhere; place++ {
		request := all.at(place)
		other, stored := r.recall.askedBy(idOf(request))
		if !stored {
			break
		}
		if bytes.Equal(other.question, question) && !all.taken[request.name] {
			return request
		}
	}
	misgiven, _ := r.recall.askedBy(all.misgiven[string(question)])
	switch {
	case misgiven.question != nil: // Otherwise the other request was asked anew.
		return nil
	case len(all.underWay) > 0, next.overlapped:
		return byQuestion
	case nextIsStored:
		all.misgiven[string(next.question)] = idOf(byPlace)
	}
	return byPlace
}

func (q *requests) under(key seriesKey) *namesakes {
	if q.byName == nil {
		q.byName = map[seriesKey]*namesakes{}
	}
	if q.byName[key] == nil {
		q.byName[key] = &namesakes{id: key.id, name: key.name, taken: map[string]bool{}, underWay: map[*modelRequest]bool{}, misgiven: map[string]pg.ID{}}
	}
	return q.byName[key]
}

// end frees the name of a request that has failed, so that the next is another try of it.
func (q *requests) end(all *namesakes, request *modelRequest, answered bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	delete(all.underWay, request)
	if all.taken[request.name] = answered; answered {
		all.last = max(all.last, request.place)
	}
}

func (n *namesakes) at(place int) *modelRequest {
	if place == 1 {
		return &modelRequest{name: n.name, place: place}
	}
	return &modelRequest{name: fmt.Sprintf("%s #%d", text.Clip(n.name, 240), place), place: place}
}

// asking returns the first name with the question that is not taken.
func (n *namesakes) asking(question []byte) *modelRequest {
	for i := 1; ; i++ {
		if name := fmt.Sprintf("%s @%.8x #%d", text.Clip(n.name, 220), question, i); !n.taken[name] {
			return &modelRequest{name: name}
		}
	}
}
