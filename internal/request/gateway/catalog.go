package gateway

import (
	"context"
	"fmt"
	"sync"
	"time"
	"unique"

	"golang.org/x/sync/singleflight"

	"github.com/semel/semel/internal/request/mcpmeta"
)

const (
	// listFor is how long a list of tools is believed. A server with no sessions
	// may have no way to say that it has changed.
	listFor     = time.Minute
	listTimeout = 5 * time.Second
	// relistAfter is the pause after a list that could not be had.
	relistAfter = time.Second
	maxLists    = 1024
	maxPages    = 1000
)

// catalog remembers the upstream's tools, which may differ by caller and by
// session. The gateway asks for them itself, since a client need not.
type catalog struct {
	asking singleflight.Group

	mu    sync.Mutex
	lists map[string]toolList
	// changes counts the calls of forget, so that a list which was on its way then is not kept.
	changes int
}

type toolList struct {
	tools   map[string]toolFacts
	expires time.Time
}

type toolFacts struct {
	readOnly bool
	// headers names, for an argument, the HTTP header that must repeat it.
	headers map[string]string
	// Many callers have the same tools, and share these.
	inputSchema, outputSchema unique.Handle[string]
}

// reads reports whether a call can be passed on unrecorded, and counts it if so. In doubt, it writes.
func (g *gateway) reads(c *call) bool {
	reads := c.rule.policy == policyRead || c.rule.policy == "" && c.tool != "" && g.catalog.facts(c.client, c, c.tool).readOnly
	if reads {
		g.count(c.client, handledRead)
	}
	return reads
}

// checkRule refuses a call whose rule names an argument that the tool does not have.
// Different calls would count as equal, or a repeat as a new call.
func (g *gateway) checkRule(ctx context.Context, c *call) error {
	for setting, paths := range map[string][]string{"arguments": c.rule.arguments, "key_argument": {c.rule.keyArgument}, "key_from": {c.rule.keyFrom}} {
		for _, path := range paths {
			if path == "" || c.params.child("arguments").has(path) {
				continue
			}
			if mcpmeta.Lacks([]byte(g.catalog.facts(ctx, c, c.tool).inputSchema.Value()), path) {
				err := fmt.Errorf("the setting %s of the tool %q names %q, which is not in the tool's input schema", setting, c.label(), path)
				g.Logger.Error("semel: a call was refused; correct the configuration", "error", err)
				return err
			}
		}
	}
	return nil
}

func (k *catalog) forget() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.lists = nil
	k.changes++
}

func (k *catalog) facts(ctx context.Context, c *call, tool string) toolFacts {
	if facts, listed := k.list(ctx, c).tools[tool]; listed {
		return facts
	}
	return factsOf(nil)
}

func (k *catalog) list(ctx context.Context, c *call) toolList {
	whose := c.conversation()
	k.mu.Lock()
	list, changes := k.lists[whose], k.changes
	k.mu.Unlock()
	if time.Now().Before(list.expires) || list.tools != nil && c.busy() {
		return list
	}
	fetched, _, _ := k.asking.Do(fmt.Sprint(whose, changes), func() (any, error) {
		list := fetchTools(ctx, c, list)
		k.mu.Lock()
		defer k.mu.Unlock()
		if k.lists == nil || len(k.lists) >= maxLists {
			k.lists = map[string]toolList{}
		}
		if k.changes == changes {
			k.lists[whose] = list
		}
		return list, nil
	})
	return fetched.(toolList)
}

// fetchTools falls back on the earlier list, since a server that is busy with one call may not answer.
func fetchTools(ctx context.Context, c *call, earlier toolList) toolList {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), listTimeout)
	defer cancel()
	tools, params, followed := map[string]toolFacts{}, object{}, map[string]bool{}
	for range maxPages {
		page, err := c.query(ctx, methodList, params)
		// An empty cursor is a cursor, but some servers end their list with one. They then refuse it, or start again.
		if err != nil && followed[""] {
			break
		} else if err != nil {
			return toolList{earlier.tools, time.Now().Add(relistAfter)}
		}
		for _, tool := range member[[]object](page, "tools") {
			tools[tool.text("name")] = factsOf(tool)
		}
		next := page.text("nextCursor")
		if !page.has("nextCursor") || followed[next] {
			break
		}
		params, followed[next] = object{"cursor": page["nextCursor"]}, true
	}
	return toolList{tools, time.Now().Add(listFor)}
}

func factsOf(tool object) toolFacts {
	facts := toolFacts{readOnly: member[bool](tool.child("annotations"), "readOnlyHint"), headers: map[string]string{}}
	facts.inputSchema, facts.outputSchema = unique.Make(string(tool["inputSchema"])), unique.Make(string(tool["outputSchema"]))
	for name, schema := range tool.child("inputSchema").child("properties") {
		if header := split(schema).text("x-mcp-header"); header != "" {
			facts.headers[name] = header
		}
	}
	return facts
}
