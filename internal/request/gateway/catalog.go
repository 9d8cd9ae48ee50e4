package gateway

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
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

// catalog remembers the upstream's tools, which may differ by principal and by
// session. The gateway asks for them itself, since a client need not.
type catalog struct {
	asking singleflight.Group

	mu    sync.Mutex
	lists map[origin]toolList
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
}

// reads reports whether a call can be passed on unrecorded. In doubt, it writes.
func (g *gateway) reads(ctx context.Context, c *call) bool {
	if c.rule.policy != "" {
		return c.rule.policy == policyRead
	}
	return c.tool != "" && g.catalog.facts(ctx, c, c.tool).readOnly
}

func (k *catalog) forget() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.lists = nil
	k.changes++
}

func (k *catalog) facts(ctx context.Context, c *call, tool string) toolFacts {
	k.mu.Lock()
	list, changes := k.lists[c.origin], k.changes
	k.mu.Unlock()
	if time.Now().Before(list.expires) {
		return list.tools[tool]
	}
	fetched, _, _ := k.asking.Do(string(encode([]string{c.scope, c.session, string(encode(changes))})), func() (any, error) {
		list := fetchTools(ctx, c, list)
		k.mu.Lock()
		defer k.mu.Unlock()
		if k.lists == nil || len(k.lists) >= maxLists {
			k.lists = map[origin]toolList{}
		}
		if k.changes == changes {
			k.lists[c.origin] = list
		}
		return list, nil
	})
	return fetched.(toolList).tools[tool]
}

// fetchTools falls back on the earlier list, since a server that is busy with one call may not answer.
func fetchTools(ctx context.Context, c *call, earlier toolList) toolList {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), listTimeout)
	defer cancel()
	tools, params := map[string]toolFacts{}, object{}
	for range maxPages {
		page, err := c.askAlongside(ctx, methodList, params)
		if err != nil {
			return toolList{earlier.tools, time.Now().Add(relistAfter)}
		}
		for _, tool := range member[[]object](page, "tools") {
			tools[tool.text("name")] = factsOf(tool)
		}
		if page.text("nextCursor") == "" {
			break
		}
		params = object{"cursor": page["nextCursor"]}
	}
	return toolList{tools, time.Now().Add(listFor)}
}

func factsOf(tool object) toolFacts {
	facts := toolFacts{readOnly: member[bool](tool.child("annotations"), "readOnlyHint"), headers: map[string]string{}}
	for name, schema := range tool.child("inputSchema").child("properties") {
		if header := parse(schema).text("x-mcp-header"); header != "" {
			facts.headers[name] = header
		}
	}
	return facts
}
