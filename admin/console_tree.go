package admin

import (
	"cmp"
	"context"
	"net/http"
	"slices"

	"github.com/semel/semel/internal/console"
	"github.com/semel/semel/internal/kit/text"
	"github.com/semel/semel/internal/pg"
)

// A tree is drawn with at most this many tasks, and this many generations.
const (
	treeTasks = 500
	treeDepth = 30
)

type treePage struct {
	Top       *treeNode
	Keys      int
	Truncated bool
}

// treeNode is one key, with its task at each consumer and hop.
type treeNode struct {
	Scope, Key string
	// Name is what its parent called it, if that is known.
	Name     string
	IsTop    bool
	Tasks    []treeTask
	Children []*treeNode
}

// tree draws what a key has started, a generation at a time.
func (v *visit) tree(ctx context.Context) error {
	scope, key := v.Form.Get("scope"), v.Form.Get("key")
	if err := checkAddress(scope, key); err != nil {
		return err
	}
	own, err := readNodes(ctx, v.admin.db, scope, key, treeTasks)
	if err != nil {
		return v.admin.failed(ctx, "read the tree", err)
	}
	page := &treePage{Top: &treeNode{Scope: scope, Key: key, IsTop: true, Tasks: own}}
	if err := page.grow(ctx, v.admin.db); err != nil {
		return v.admin.failed(ctx, "read the tree", err)
	}
	if len(own) == 0 && len(page.Top.Children) == 0 {
		return console.Refuse(http.StatusNotFound, "No task has this key in this scope, and none descends from it.")
	}
	return v.Render(http.StatusOK, text.Clip(key, 60), "tree", &consoleView{Tree: page})
}

func (p *treePage) grow(ctx context.Context, db *pg.DB) error {
	nodes := map[string]*treeNode{p.Top.Key: p.Top}
	generation, room := []string{p.Top.Key}, treeTasks
	for depth := 0; len(generation) > 0; depth++ {
		rows, err := childNodes(ctx, db, p.Top.Scope, generation, room+1)
		if err != nil {
			return err
		}
		if depth == treeDepth {
			room = 0
		}
		if len(rows) > room {
			p.Truncated, rows = true, rows[:room]
		}
		started, err := readStarted(ctx, db, p.Top.Scope, generation, pg.ColumnOf(rows, func(t treeTask) string { return t.Key }))
		if err != nil {
			return err
		}
		generation, room = nil, room-len(rows)
		for _, row := range rows {
			// Producers write the lineage, so it may have a loop. A key is drawn once.
			node := nodes[row.Key]
			if node == nil {
				node = &treeNode{Scope: p.Top.Scope, Key: row.Key, Name: started[row.Key].Name}
				nodes[row.Key], generation = node, append(generation, row.Key)
				nodes[row.Parent].Children = append(nodes[row.Parent].Children, node)
			}
			row.Subject = cmp.Or(row.Subject, started[row.Key].Subject)
			known := slices.ContainsFunc(node.Tasks, func(t treeTask) bool { return t.Consumer == row.Consumer && t.Hop == row.Hop })
			if !known {
				node.Tasks = append(node.Tasks, row)
			}
		}
	}
	p.Keys = len(nodes)
	return nil
}
