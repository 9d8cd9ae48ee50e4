package admin

import (
	"context"
	"time"

	"github.com/semel/semel/internal/pg"
	"github.com/semel/semel/internal/schema"
)

// SetPatience shortens the wait for a silent server.
func (a *Admin) SetPatience(patience time.Duration) { a.patience = patience }

// EraseWithoutPreview runs an erasure's transaction alone, as if its preview had found nothing in the way.
func (a *Admin) EraseWithoutPreview(ctx context.Context, scope string) error {
	_, err := eraseData(ctx, a.db, erasureSelection{Scope: scope}, nil, schema.AuditRecord{Target: pg.NewToken()})
	return err
}
