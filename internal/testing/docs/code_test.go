//go:build deployment

package docs

import (
	"encoding/json"
	"errors"
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/semel/semel/internal/dev/process"
	"github.com/semel/semel/internal/testing/testenv"
)

// goCommand runs go at the top of the checkout, and returns its standard output.
func goCommand(t *testing.T, args ...string) string {
	t.Helper()
	return testenv.Run(t, process.Options{Path: "go", Args: args, Dir: checkout})
}

// compiler checks source against the compiled packages of the checkout.
type compiler struct {
	files    *token.FileSet
	importer types.Importer
}

func newCompiler(t *testing.T) compiler {
	list := append([]string{"list", "-export", "-deps", "-f", "{{.ImportPath}} {{.Export}}"}, slices.Collect(maps.Values(packages))...)
	exports := map[string]string{}
	for line := range strings.Lines(goCommand(t, list...)) {
		path, file, _ := strings.Cut(strings.TrimSpace(line), " ")
		exports[path] = file
	}
	files := token.NewFileSet()
	return compiler{files, importer.ForCompiler(files, "gc", func(path string) (io.ReadCloser, error) { return os.Open(exports[path]) })}
}

// check returns the errors in source, less those that excused matches.
func (c compiler) check(source string, excused *regexp.Regexp) error {
	file, err := parser.ParseFile(c.files, "", source, parser.SkipObjectResolution)
	if err != nil {
		return err
	}
	var errs []error
	config := types.Config{Importer: c.importer, Error: func(err error) {
		if excused == nil || !excused.MatchString(err.Error()) {
			errs = append(errs, err)
		}
	}}
	_, _ = config.Check("main", c.files, []*ast.File{file}, nil) // Its error is the first of errs.
	return errors.Join(errs...)
}

// An excerpt need not use all that it makes. The models' SDKs are not in this
// module, so only the calls to Semel around them are checked.
var excusedInExcerpts = regexp.MustCompile(`not used|undefined: (openai|option)$`)

// checkStatements checks a block as the body of a function, with whichever results suit its returns.
func (c compiler) checkStatements(before program, path string, b block) (err error) {
	for _, results := range []string{"", "error", "(any, error)"} {
		with := maps.Clone(before)
		with["excerpt"] = fmt.Sprintf("func _() %s {\n//line %s:%d\n%s\npanic(0)\n}\n", results, path, b.line, b.code)
		err = c.check(with.source(), excusedInExcerpts)
		if err == nil {
			break
		}
	}
	return err
}

// assumed returns what a page's excerpts use and do not declare. The guide has no
// such file, since a reader must be able to type it in.
func assumed(t *testing.T, p page) program {
	path := filepath.Join("testdata", strings.TrimSuffix(filepath.Base(p.path), ".md")+".go.txt")
	given := program{}
	code, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return given
	}
	must(t, err)
	must(t, given.declare(path, block{line: 1, code: string(code)}))
	return given
}

// If a new excerpt uses a name of the reader's own, declare it in testdata/PAGE.go.txt.
func TestEveryBlockOfGoCompiles(t *testing.T) {
	t.Parallel()
	c := newCompiler(t)
	for _, p := range readPages(t) {
		sofar := assumed(t, p)
		for _, b := range p.blocks {
			var err error
			if sofar.declare(p.path, b) == nil {
				err = c.check(sofar.source(), nil)
			} else {
				err = c.checkStatements(sofar, p.path, b)
			}
			if err != nil {
				t.Errorf("the block at %s:%d does not compile:\n%v", p.path, b.line, err)
			}
		}
	}
}

func TestTheGuidesProgramPassesItsOwnDrill(t *testing.T) {
	t.Parallel()
	guide := readPage(t, "docs/guide.md")
	test := slices.IndexFunc(guide.blocks, func(b block) bool { return strings.Contains(b.code, "semeltest.Drill") })
	first, last := guide.blocks[0], guide.blocks[test]
	must(t, newCompiler(t).check(first.code, nil)) // With the imports that the page prints.

	worker := program{}
	for _, b := range guide.blocks[:test] {
		must(t, worker.declare(guide.path, b))
	}
	// An overlay puts the files in this module, whose dependencies are at hand.
	dir := t.TempDir()
	home, err := filepath.Abs("shop")
	must(t, err)
	files := map[string]string{}
	for name, code := range map[string]string{"main.go": worker.source(), "main_test.go": last.code} {
		files[filepath.Join(home, name)] = filepath.Join(dir, name)
		must(t, os.WriteFile(filepath.Join(dir, name), []byte(code), 0o600))
	}
	overlay, err := json.Marshal(map[string]map[string]string{"Replace": files})
	must(t, err)
	must(t, os.WriteFile(filepath.Join(dir, "overlay.json"), overlay, 0o600))
	binary := filepath.Join(dir, "shop.test")
	goCommand(t, "test", "-c", "-vet=off", "-overlay", filepath.Join(dir, "overlay.json"), "-o", binary, home)

	output := testenv.Run(t, process.Options{Path: binary, Args: []string{"-test.v"}})
	if !strings.Contains(output, "--- PASS: TestAnOrderSurvivesCrashes") {
		t.Errorf("the guide's test did not pass:\n%s", output)
	}
}
