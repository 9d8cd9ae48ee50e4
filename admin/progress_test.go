package admin_test

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/semel/semel/admin"
	"github.com/semel/semel/consumer"
	"github.com/semel/semel/progress"
)

func TestProgressIsShownAsText(t *testing.T) {
	d := newDesk(t)
	w := d.worker(d.Config("shop"))
	consumer.HandleLong(w, "tasks.shop.chat", func(ctx context.Context, _ *consumer.LongTask[int]) (int, error) {
		return 0, errors.Join(
			progress.Write(ctx, "<i>chat", "Let me <b>look"), progress.Write(ctx, "<i>chat", map[string]string{"text": "</b>.\x1b"}),
			progress.Write(ctx, "<i>chat", map[string]string{"text": "x", "tool": "find"}), progress.Write(ctx, "<i>chat", "Found."),
			progress.Write(ctx, "long", strings.Repeat("é", 5000)+"!"))
	})
	d.Run(t.Context(), w)
	d.submit("tasks.shop.chat", "k")
	d.await(1, `SELECT count(*) FROM semel.task_keys WHERE outcome = 'done'`)

	timeline, err := d.Inspect(t.Context(), "", "k")
	d.must(err)
	want := []admin.Progress{
		{Stream: "<i>chat", Events: 4, Text: "Let me <b>look</b>.\x1b\n{\"text\":\"x\",\"tool\":\"find\"}\nFound."},
		{Stream: "long", Events: 1, Text: strings.Repeat("é", 4095) + "!", Cut: true},
	}
	if !slices.Equal(timeline.Progress, want) {
		t.Errorf("the progress is %.300v", timeline.Progress)
	}
	page := openSite(t, d.Env, admin.ConsoleConfig{Authorize: asAda}).get("key?key=k")
	page.want(http.StatusOK, "<i>chat", "4 events", `Let me <b>look</b>.\x1b`, "this is the end")
	if strings.Contains(page.source, "<b>look") || strings.Contains(page.source, "<i>chat") {
		t.Error("the page has a task's text as markup")
	}
}
