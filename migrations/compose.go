package migrations

import (
	_ "embed"
	"fmt"
	"io/fs"
	"regexp"
	"slices"
	"strings"
	"time"
)

//go:embed lock_tables.sql
var lockTemplate string

// lockLimit is how long a migration tries to lock the tables that it changes.
const lockLimit = time.Minute

// lockOrder is the order in which a task's transaction reaches the tables.
var lockOrder = []string{"keys", "pending", "effects", "pauses", "memos", "attempts", "outbox", "outbox_sent"}

var (
	createdTable    = regexp.MustCompile(`(?i)CREATE (?:UNLOGGED )?(?:TABLE|VIEW) \{schema\}\.(\w+)`)
	createdFunction = regexp.MustCompile(`(?i)CREATE (?:OR REPLACE )?FUNCTION \{schema\}\.(\w+)`)
	// ON names the table of an index or a trigger.
	changedTable = regexp.MustCompile(`(?i)\b(?:ALTER TABLE|DROP TABLE|REFERENCES|ON)\s+\{schema\}\.(\w+)`)
	comment      = regexp.MustCompile(`(?m)--.*$`)
)

// versionSQL is all the files that start with the version's number, in the order
// of their names. It is empty if there is no such version.
func versionSQL(version int) (string, error) {
	names, err := fs.Glob(files, fmt.Sprintf("sql/%03d_*.sql", version))
	if err != nil {
		return "", err
	}
	var joined strings.Builder
	for _, name := range names {
		body, err := files.ReadFile(name)
		if err != nil {
			return "", err
		}
		fmt.Fprintf(&joined, "\n%s", body)
	}
	// The catalogue cannot tell Semel's objects from an application's in the same schema.
	sql := joined.String()
	return strings.NewReplacer(
		"{new tables}", textArray(namesIn(sql, createdTable)),
		"{new functions}", textArray(namesIn(sql, createdFunction)),
	).Replace(sql), nil
}

// lockSQL locks the tables that sql changes and does not itself create.
func lockSQL(sql string, limit time.Duration) string {
	created := namesIn(sql, createdTable)
	tables := slices.DeleteFunc(namesIn(sql, changedTable), func(name string) bool { return slices.Contains(created, name) })
	if len(tables) == 0 {
		return ""
	}
	slices.SortStableFunc(tables, func(a, b string) int { return lockRank(a) - lockRank(b) })
	for i, name := range tables {
		tables[i] = "{schema}." + name
	}
	block := strings.NewReplacer("{tables}", textArray(tables), "{limit}", fmt.Sprintf("%.0f s", limit.Seconds())).Replace(lockTemplate)
	// Some migration tools end a statement at a semicolon that ends a line.
	return "\n" + strings.ReplaceAll(strings.TrimSpace(block), ";\n", "\n;") + "\n"
}

func lockRank(table string) int {
	if rank := slices.Index(lockOrder, table); rank >= 0 {
		return rank
	}
	return len(lockOrder)
}

// namesIn lists what the pattern's group matches in sql, sorted and once each.
func namesIn(sql string, pattern *regexp.Regexp) []string {
	var names []string
	for _, match := range pattern.FindAllStringSubmatch(comment.ReplaceAllString(sql, ""), -1) {
		names = append(names, match[1])
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func textArray(items []string) string {
	quoted := make([]string, len(items))
	for i, item := range items {
		quoted[i] = "'" + item + "'"
	}
	return "ARRAY[" + strings.Join(quoted, ", ") + "]::text[]"
}
