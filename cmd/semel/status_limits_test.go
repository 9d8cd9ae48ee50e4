package main

import "testing"

func TestStatusShowsALimit(t *testing.T) {
	o := newOpShell(t)
	o.Throttle("model", nil)
	o.says(o.semel(0, "status"), "Limit: model has put calls off for 29m", "1 permit in use", "asked for no calls for ")
	o.says(o.semel(0, "status", "--json"), `"waited_seconds"`, `"closed_until"`)
}
