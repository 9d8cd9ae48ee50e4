package docs

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	inlineCode  = regexp.MustCompile("`[^`\n]*`")
	link        = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	heading     = regexp.MustCompile(`(?m)^#+ (.*)$`)
	pageInCode  = regexp.MustCompile(`\bdocs/[\w-]+\.md(#[\w-]+)?`)
	punctuation = regexp.MustCompile(`[^\pL\pN_ -]`)
)

// links returns the targets of the page's links within the checkout, as path#anchor.
func (p page) links() (targets []string) {
	for _, match := range link.FindAllStringSubmatch(inlineCode.ReplaceAllString(p.prose, ""), -1) {
		switch target := match[1]; {
		case strings.Contains(target, "://"):
		case strings.HasPrefix(target, "#"):
			targets = append(targets, p.path+target)
		default:
			targets = append(targets, filepath.Join(filepath.Dir(p.path), target))
		}
	}
	return targets
}

// anchors returns the names that GitHub gives the page's headings.
func (p page) anchors() (names []string) {
	for _, match := range heading.FindAllStringSubmatch(p.prose, -1) {
		names = append(names, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
	}
	return names
}

func checkLink(t *testing.T, from, target string) {
	t.Helper()
	path, anchor, _ := strings.Cut(target, "#")
	if _, err := os.Stat(filepath.Join(checkout, path)); err != nil {
		t.Errorf("%s links to %s, which does not exist", from, path)
	} else if anchor != "" && !slices.Contains(readPage(t, path).anchors(), anchor) {
		t.Errorf("%s links to %s, which is no heading", from, target)
	}
}

func TestEveryLinkLeadsSomewhere(t *testing.T) {
	t.Parallel()
	for _, p := range readPages(t) {
		for _, target := range p.links() {
			checkLink(t, p.path, target)
		}
	}
}

func TestEveryPageThatTheCodeNamesExists(t *testing.T) {
	t.Parallel()
	tree := os.DirFS(checkout)
	must(t, fs.WalkDir(tree, ".", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && (entry.Name() == ".git" || entry.Name() == "node_modules"):
			return fs.SkipDir
		case !slices.Contains([]string{".go", ".html", ".py"}, filepath.Ext(path)):
			return nil
		}
		code, err := fs.ReadFile(tree, path)
		for _, target := range pageInCode.FindAll(code, -1) {
			checkLink(t, path, string(target))
		}
		return err
	}))
}

func TestTheREADMELinksToEveryPage(t *testing.T) {
	t.Parallel()
	links := readPage(t, "README.md").links()
	for _, p := range readPages(t) {
		if p.path != "README.md" && !slices.Contains(links, p.path) {
			t.Errorf("the README has no link to %s", p.path)
		}
	}
}
