package gateway

import (
	"context"
)

// handling is what the gateway did with a request for a tool, as its metric says it.
type handling string

const (
	handledRead        handling = "read"
	handledSent        handling = "sent"
	handledShared      handling = "shared"
	handledReplayed    handling = "replayed"
	handledHeld        handling = "held"
	handledRejected    handling = "rejected"
	handledUnknown     handling = "unknown"
	handledConflict    handling = "conflict"
	handledInvalid     handling = "invalid"
	handledUnavailable handling = "unavailable"
	handledOverloaded  handling = "overloaded"
	handledOtherCaller handling = "other_caller"
	handledLeft        handling = "left"
)

// handlingOf is for the action with which a request ends.
var handlingOf = map[action]handling{
	send: handledSent, attach: handledLeft, await: handledLeft, share: handledShared, replay: handledReplayed,
	hold: handledHeld, held: handledHeld, rejected: handledRejected, inDoubt: handledUnknown, conflict: handledConflict,
	keyTaken: handledOtherCaller, answerOwed: handledOtherCaller, renamed: handledConflict, stopped: handledUnavailable,
}

// count has no label for the tool, since a client may send any name.
func (g *gateway) count(ctx context.Context, h handling) {
	g.journal.Telemetry.CountToolRequest(ctx, string(h))
}
