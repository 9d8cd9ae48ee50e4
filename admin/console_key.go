package admin

import (
	"context"
	"net/http"
	"strings"

	"github.com/semel/semel/internal/text"
)

type keyPage struct {
	*Timeline
	// Drawn is the children in the lineage, and Folded the rest.
	Drawn, Folded []childNode
}

type childNode struct {
	Child
	// Traceable is false for a sent message that no inbox here has. Its key
	// has no timeline to link to.
	Traceable bool
}

const drawnChildren = 5

func (v *visit) key(ctx context.Context) error {
	key := v.form.Get("key")
	if strings.TrimSpace(key) == "" {
		return v.redirect("./")
	}
	timeline, err := v.admin.Inspect(ctx, v.form.Get("scope"), key)
	if err != nil {
		return err
	}
	// The search box knows no scope, and what is pasted may have space around it.
	if len(timeline.Events) == 0 && !v.form.Has("scope") {
		if len(timeline.OtherScopes) == 1 {
			return v.redirect(consoleLink("key", "key", key, "scope", timeline.OtherScopes[0]))
		}
		if trimmed := strings.TrimSpace(key); trimmed != key && len(timeline.OtherScopes) == 0 {
			return v.redirect(consoleLink("key", "key", trimmed))
		}
	}
	status := http.StatusOK
	if len(timeline.Events) == 0 && len(timeline.OtherScopes) == 0 {
		status = http.StatusNotFound
	}
	var children []childNode
	for _, child := range timeline.Children {
		children = append(children, childNode{child, child.Consumer != "" || child.State != stateSent})
	}
	drawn := min(len(children), drawnChildren)
	return v.render(status, text.Clip(key, 60), "key", consoleView{
		Search:  key,
		Key:     &keyPage{timeline, children[:drawn], children[drawn:]},
		Records: recordCards{timeline.Tasks, timeline.Effects, timeline.Messages},
	})
}
