//go:build deployment

package docs

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"maps"
	"regexp"
	"slices"
	"strings"
)

const module = "github.com/semel/semel"

// packages are those that a block may use with no import, by name.
var packages = map[string]string{
	"context": "context", "errors": "errors", "fmt": "fmt", "http": "net/http", "io": "io", "log": "log", "os": "os",
	"reflect": "reflect", "signal": "os/signal", "sql": "database/sql", "json": "encoding/json", "strings": "strings", "syscall": "syscall", "testing": "testing", "time": "time",

	"attribute": "go.opentelemetry.io/otel/attribute",
	"baggage":   "go.opentelemetry.io/otel/baggage",
	"grpc":      "google.golang.org/grpc",
	"jetstream": "github.com/nats-io/nats.go/jetstream",
	"mcp":       "github.com/modelcontextprotocol/go-sdk/mcp",
	"nats":      "github.com/nats-io/nats.go",
	"pgx":       "github.com/jackc/pgx/v5",
	"pgxpool":   "github.com/jackc/pgx/v5/pgxpool",
	"proto":     "google.golang.org/protobuf/proto",
	"protojson": "google.golang.org/protobuf/encoding/protojson",
	"sdktrace":  "go.opentelemetry.io/otel/sdk/trace",

	"admin":      module + "/admin",
	"await":      module + "/await",
	"consumer":   module + "/consumer",
	"dedupe":     module + "/dedupe",
	"effect":     module + "/effect",
	"grpckey":    module + "/dedupe/grpckey",
	"sqltx":      module + "/sqltx",
	"httpkey":    module + "/dedupe/httpkey",
	"httpmemo":   module + "/effect/httpmemo",
	"httptasks":  module + "/tasks/httptasks",
	"mcptool":    module + "/mcptool",
	"migrations": module + "/migrations",
	"outbox":     module + "/outbox",
	"progress":   module + "/progress",
	"semel":      module,
	"semeltest":  module + "/semeltest",
	"tasks":      module + "/tasks",
}

// program is the declarations that a reader has after some blocks of a page, by name.
// Each starts with a line directive, so that errors point into the page.
type program map[string]string

func parseFile(code string) (*ast.File, error) {
	return parser.ParseFile(token.NewFileSet(), "", code, parser.SkipObjectResolution)
}

// declare adds the block's declarations, in place of earlier ones of the same names.
// It returns an error, and adds nothing, if the block is not made of declarations.
func (p program) declare(path string, b block) error {
	code := b.code
	if !b.isFile() {
		code = "package main; " + code
	}
	file, err := parseFile(code)
	if err != nil {
		return err
	}
	for _, decl := range file.Decls {
		start, end := decl.Pos()-file.FileStart, decl.End()-file.FileStart
		if name := nameOf(decl); name != "" {
			p[name] = fmt.Sprintf("//line %s:%d\n%s\n", path, b.line+strings.Count(code[:start], "\n"), code[start:end])
		}
	}
	return nil
}

// isFile reports whether the block is a whole file, with its imports.
func (b block) isFile() bool { return strings.HasPrefix(b.code, "package ") }

// nameOf returns the first name that decl declares, or "" for imports.
func nameOf(decl ast.Decl) (name string) {
	var parts []ast.Node
	switch decl := decl.(type) {
	case *ast.FuncDecl:
		parts = append(parts, decl.Name)
		if decl.Recv != nil {
			parts = append(parts, decl.Recv.List[0].Type)
		}
	case *ast.GenDecl:
		if decl.Tok != token.IMPORT {
			parts = append(parts, decl)
		}
	}
	for _, part := range parts {
		for node := range ast.Preorder(part) {
			if ident, ok := node.(*ast.Ident); ok {
				name += "." + ident.Name
				break
			}
		}
	}
	return name
}

var qualifier = regexp.MustCompile(`\b(\w+)\.[A-Z]`)

// source returns the program as one file, with the imports that an editor would add.
func (p program) source() string {
	var body strings.Builder
	for _, name := range slices.Sorted(maps.Keys(p)) {
		body.WriteString(p[name])
	}
	imports := map[string]bool{}
	for _, match := range qualifier.FindAllStringSubmatch(body.String(), -1) {
		if path, ok := packages[match[1]]; ok {
			imports[fmt.Sprintf("import %s %q\n", match[1], path)] = true
		}
	}
	return "package main\n" + strings.Join(slices.Sorted(maps.Keys(imports)), "") + body.String()
}
