package wirefault

import (
	"strings"
	"testing"
)

func TestStatementVerbs(t *testing.T) {
	t.Parallel()
	for sql, want := range map[string]string{
		"":                                   "",
		" commit ":                           "COMMIT",
		"begin;select $1, $2;;Commit work":   "BEGIN SELECT COMMIT",
		"-- a; b\n/* c; d */ COMMIT":         "COMMIT",
		`SELECT ';commit', "x;commit"`:       "SELECT",
		`SELECT 'it''s;commit'; END`:         "SELECT END",
		`SELECT E'\';commit'; END`:           "SELECT END",
		`SELECT '\'; END`:                    "SELECT END",
		"DO $$ BEGIN NULL; END $$; ROLLBACK": "DO ROLLBACK",
		"DO $f$ $$; END $f$":                 "DO",
		`SELECT E'unfinished; commit\`:       "SELECT",
	} {
		if got := strings.Join(statementVerbs(sql), " "); got != want {
			t.Errorf("%q: got %q, want %q", sql, got, want)
		}
	}
}
