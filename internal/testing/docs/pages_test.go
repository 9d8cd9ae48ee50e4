package docs

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

const checkout = "../../.."

// page is a Markdown file.
type page struct {
	// path is from the top of the checkout.
	path   string
	prose  string
	blocks []block
}

// block is a fenced block of Go.
type block struct {
	// line is that of its first line of code.
	line int
	code string
}

var fenced = regexp.MustCompile("(?ms)^ *```(\\w*)\n(.*?)^ *```$")

func readPage(t *testing.T, path string) page {
	t.Helper()
	content, err := os.ReadFile(filepath.Join(checkout, path))
	must(t, err)
	text := strings.ReplaceAll(string(content), "\r\n", "\n")
	p := page{path: path, prose: fenced.ReplaceAllString(text, "")}
	for _, at := range fenced.FindAllStringSubmatchIndex(text, -1) {
		if language := text[at[2]:at[3]]; language == "go" {
			p.blocks = append(p.blocks, block{line: strings.Count(text[:at[4]], "\n") + 1, code: text[at[4]:at[5]]})
		}
	}
	return p
}

func readPages(t *testing.T) (pages []page) {
	t.Helper()
	for _, pattern := range []string{"*.md", "docs/*.md"} {
		paths, err := filepath.Glob(filepath.Join(checkout, pattern))
		must(t, err)
		for _, path := range paths {
			path, err := filepath.Rel(checkout, path)
			must(t, err)
			pages = append(pages, readPage(t, path))
		}
	}
	if len(pages) == 0 {
		t.Fatal("no pages were found")
	}
	return pages
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
