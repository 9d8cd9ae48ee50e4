package admin

import "time"

// SetPatience shortens the wait for a silent server.
func (a *Admin) SetPatience(patience time.Duration) { a.patience = patience }
