package admin

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"

	"github.com/semel/semel/internal/schema"
)

type overviewPage struct {
	*Status
	Consumer string // the chart's, or empty for all
	Span     chartSpan
	Spans    []chartSpan
	Chart    chart
	// Urgent needs a person, and Retrying does not.
	Urgent, Retrying []groupRow
	// Waiting is the tasks and messages that need a person. An effect is left
	// out, as it would count a second time beside its task, unless that has ended.
	Waiting Level
}

// groupRow is a group, and for effects the tasks that wait for them.
type groupRow struct {
	Group
	Tasks []Group
}

func (v *visit) overview(ctx context.Context) (err error) {
	page := &overviewPage{Consumer: v.Form.Get("consumer"), Spans: chartSpans()}
	name := cmp.Or(v.Form.Get("span"), "1h")
	i := slices.IndexFunc(page.Spans, func(s chartSpan) bool { return s.Name == name })
	if i < 0 {
		return fmt.Errorf("%w: the span must be 1h, 6h, 24h or 7d", ErrInvalid)
	}
	page.Span = page.Spans[i]
	if page.Status, err = v.admin.Status(ctx); err != nil {
		return err
	}
	minutes, err := v.admin.Activity(ctx, page.Consumer, page.Span.Length)
	if err != nil {
		return err
	}
	page.Chart = drawChart(minutes, page.Span)
	for _, group := range page.Attention {
		page.place(group)
	}
	return v.Render(http.StatusOK, "Overview", "overview", &consoleView{Overview: page})
}

// place relies on effects coming first.
func (p *overviewPage) place(group Group) {
	if !group.NeedsPerson {
		p.Retrying = append(p.Retrying, groupRow{Group: group})
		return
	}
	if group.Kind != KindEffect || group.Reason == string(schema.ReasonNoUndo) {
		p.Waiting.add(group.Level)
	}
	for i, row := range p.Urgent {
		if group.Kind == KindTask && row.Kind == KindEffect && row.Consumer == group.Consumer && row.Reason == group.Reason {
			p.Urgent[i].Tasks = append(row.Tasks, group)
			return
		}
	}
	p.Urgent = append(p.Urgent, groupRow{Group: group})
}

func (v *visit) doctor(ctx context.Context) error {
	findings, err := v.admin.Doctor(ctx)
	if err != nil {
		return err
	}
	worstFirst := []Severity{Problem, Warning, OK}
	slices.SortStableFunc(findings, func(a, b Finding) int {
		return slices.Index(worstFirst, a.Severity) - slices.Index(worstFirst, b.Severity)
	})
	return v.Render(http.StatusOK, "Doctor", "doctor", &consoleView{Findings: findings})
}
