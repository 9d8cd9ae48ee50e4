package httpmemo

import (
	"fmt"

	"github.com/semel/semel"
)

// Part is one piece of a 2xx response: a server-sent event, a frame of an AWS
// event stream, a line of JSON, an element of a JSON array, or a whole JSON document.
type Part struct {
	// Event is the name of the event or frame, if it has one.
	Event string
	// Data is its content. It must not be changed.
	Data []byte
}

// Verdict is what a [Part] says of its response.
type Verdict int

const (
	// Unrecognised says nothing. The caller gets such a part with the next one
	// that is [More], or once the response is stored.
	Unrecognised Verdict = iota
	// More is a part that can be shown at once, such as a few words of text. The
	// response is cut short if it ends here.
	More
	// Hold is like [More], but a caller might act on it, as on a tool call. It
	// and all later parts wait until the response is stored.
	Hold
	// MayEnd is like [Hold], but the response is whole if it ends here.
	MayEnd
	// Last completes the response. Nothing after it is read.
	Last
	// Failed says that the response is an error, and must not be stored.
	Failed
)

// progress follows the parts of one response.
type progress struct {
	judge   func(Part) Verdict
	formats formats
	// began is set by any part, and recognised by one that has a verdict.
	began, recognised bool
	// allJSON is set by a part in one of the built-in formats, whose parts are all JSON.
	allJSON bool
	// held is set once nothing more may be shown before the response is stored.
	held bool
	// unfinished is set while the response may not end. A proxy can end a broken
	// stream cleanly, so only its content tells.
	unfinished bool
	complete   bool
}

func (p *progress) note(part Part, framing framing) (Verdict, error) {
	verdict, err := p.usersVerdict(part)
	if verdict == Unrecognised {
		verdict = p.formats.judge(part, framing)
		p.allJSON = p.allJSON || verdict != Unrecognised
	}
	p.began = true
	if verdict != Unrecognised {
		p.recognised = true
		p.held = p.held || verdict != More
		p.unfinished = verdict == More || verdict == Hold
		p.complete = verdict == Last
	}
	return verdict, err
}

// usersVerdict recovers because it runs in a goroutine of its own, where a panic would end the worker.
func (p *progress) usersVerdict(part Part) (verdict Verdict, err error) {
	if p.judge == nil {
		return Unrecognised, nil
	}
	defer func() {
		if cause := recover(); cause != nil {
			err = semel.Permanent(fmt.Errorf("the transport's Judge panicked: %v", cause))
		}
	}()
	verdict = p.judge(part)
	if verdict < Unrecognised || verdict > Failed {
		return Unrecognised, semel.Permanent(fmt.Errorf("the transport's Judge returned %d, which is no Verdict", verdict))
	}
	return verdict, nil
}
