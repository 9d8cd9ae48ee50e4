package migrations

import (
	"fmt"
	"io/fs"
	"regexp"
	"slices"
	"strings"
)

var (
	createdTable    = regexp.MustCompile(`(?i)CREATE (?:UNLOGGED )?(?:TABLE|VIEW) \{schema\}\.(\w+)`)
	createdFunction = regexp.MustCompile(`(?i)CREATE (?:OR REPLACE )?FUNCTION \{schema\}\.(\w+)`)
	comment         = regexp.MustCompile(`(?m)--.*$`)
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
	// A version's grants name its new objects, since the catalogue cannot tell Semel's from an application's.
	sql := joined.String()
	return strings.NewReplacer(
		"{new tables}", textArray(namesIn(sql, createdTable)),
		"{new functions}", textArray(namesIn(sql, createdFunction)),
	).Replace(sql), nil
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
