package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/semel/semel/internal/kit/text"
)

// errorWidth is the most of an error that a table shows.
const errorWidth = 70

func addJSONFlag(cmd *cobra.Command, asJSON *bool) {
	cmd.Flags().BoolVar(asJSON, "json", false, "print JSON")
}

// printJSON escapes, beyond what JSON requires, all that a terminal would act on.
func printJSON[T any](out io.Writer, value T) error {
	var encoded bytes.Buffer
	encoder := json.NewEncoder(&encoded)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	if err := encoder.Encode(value); err != nil {
		return err
	}
	var safe bytes.Buffer
	for line := range strings.Lines(encoded.String()) {
		safe.WriteString(text.Safe(strings.ReplaceAll(strings.TrimSuffix(line, "\n"), "\x7f", `\u007f`)) + "\n")
	}
	_, err := safe.WriteTo(out)
	return err
}

// sheet is text for people. All that goes in is made safe for a terminal.
type sheet struct {
	buffer  bytes.Buffer
	columns tabwriter.Writer
}

func newSheet() *sheet {
	s := new(sheet)
	s.columns.Init(&s.buffer, 0, 0, 2, ' ', 0)
	return s
}

// row adds cells, which line up with those of the rows next to it.
func (s *sheet) row(cells ...string) {
	for i, cell := range cells {
		if cells[i] = text.Safe(cell); len(cells) > 1 {
			cells[i] = cmp.Or(cells[i], "-")
		}
	}
	_, _ = fmt.Fprintln(&s.columns, strings.Join(cells, "\t"))
}

// section starts a table, after an empty line unless it is the first.
func (s *sheet) section(headings ...string) {
	if _ = s.columns.Flush(); s.buffer.Len() > 0 {
		s.row()
	}
	s.row(headings...)
}

func (s *sheet) print(out io.Writer) error {
	_ = s.columns.Flush() // It writes to memory.
	_, err := s.buffer.WriteTo(out)
	return err
}

// shownAge is the time from then to now, in its largest unit or two.
func shownAge(now, then time.Time) string {
	switch d := max(now.Sub(then), 0); {
	case d < time.Minute:
		return fmt.Sprintf("%ds", d/time.Second)
	case d < time.Hour:
		return fmt.Sprintf("%dm", d/time.Minute)
	case d < 48*time.Hour:
		return fmt.Sprintf("%dh%02dm", d/time.Hour, d%time.Hour/time.Minute)
	default:
		return fmt.Sprintf("%dd", d/(24*time.Hour))
	}
}

func shownTime(t time.Time) string { return t.UTC().Format("2006-01-02 15:04:05.000") }

func shownKey(scope, key string) string {
	if key = cmp.Or(key, "(none)"); scope != "" {
		return key + " in " + scope
	}
	return key
}
