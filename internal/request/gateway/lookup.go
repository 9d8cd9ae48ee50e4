package gateway

import (
	"context"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/semel/semel/internal/journal"
)

const lookupTimeout = 30 * time.Second

// foundByLookup begins the answer of a call that a lookup has settled, and tells it from the tool's own.
const foundByLookup = "The call took effect. Its own answer was lost, and "

// lookUp asks the configured tool what became of a call, and reports whether
// that settles it. If so, r has the state that was found.
func (g *gateway) lookUp(ctx context.Context, c *call, r *record) bool {
	l := c.rule.lookup
	if l == nil {
		return false
	}
	room := g.newRoom()
	defer room.release()
	if g.load(ctx, r, room) != nil {
		return false
	}
	result, err := l.ask(ctx, c, r)
	if err != nil {
		g.Logger.Warn("semel: a lookup failed", "tool", l.tool, "reference", r.ID, "error", err)
		return false
	}
	done, absent := says(result, l.done), says(result, l.absent)
	// The record was read before the question was asked, so this errs on the safe side.
	cannotLand := r.SinceDeadline > c.rule.timeout+l.settle
	change := journal.Change{ID: r.ID, Token: r.Token}
	switch {
	case done && !absent && !member[bool](result, "isError"):
		content := append([]json.RawMessage{textBlock(foundByLookup + l.tool + " reports this:")}, member[[]json.RawMessage](result, "content")...)
		found := object{"content": encode(content)}
		if result.has("structuredContent") {
			found["structuredContent"] = result["structuredContent"]
		}
		change.To, change.Output = journal.EffectDone, stored(response(found))
	case absent && !done && cannotLand:
		change.To, change.Error = journal.EffectFailed, "a lookup found nothing"
	default:
		return false
	}
	ctx, cancel := bounded(ctx)
	defer cancel()
	if journal.ApplyChanges(ctx, g.journal.DB, []*journal.Change{&change}) != nil {
		return false
	}
	if change.Changed {
		r.State, r.size = change.To, r.size+len(change.Output)
	}
	return true
}

func (l *lookup) ask(ctx context.Context, c *call, r *record) (object, error) {
	recorded, arguments := parse(r.Input).child("arguments"), object{}
	for name, value := range l.arguments {
		source, variable := strings.CutPrefix(l.arguments.text(name), "$")
		switch {
		case !variable:
			arguments[name] = value
		case source == "reference" || source == c.rule.keyArgument:
			arguments[name] = encode(r.ID.String())
		case recorded.has(source):
			arguments[name] = recorded[source]
		default:
			return nil, fmt.Errorf("the call had no argument %s", source)
		}
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), lookupTimeout)
	defer cancel()
	return c.query(ctx, methodCall, object{"name": encode(l.tool), "arguments": encode(arguments)})
}

// says reports whether a result's text or structured content has the pattern.
func says(result object, pattern *regexp.Regexp) bool {
	if pattern == nil || needsInput(result) {
		return false
	}
	var texts []string
	for _, block := range member[[]object](result, "content") {
		texts = append(texts, block.text("text"))
	}
	if result.has("structuredContent") {
		texts = append(texts, string(encode(result["structuredContent"])))
	}
	return slices.ContainsFunc(texts, pattern.MatchString)
}
