package canon

import (
	"bytes"
	"encoding/json"
	"reflect"
	"unicode/utf8"
)

// node is a JSON value within a document.
type node struct {
	text   []byte
	offset int
	// name is set for a member of an object. path has the names from the root on.
	name, path string
}

func rootOf(document []byte) node {
	p := parser{in: document}
	p.peek()
	return node{text: document[p.at:], offset: p.at}
}

func (n node) startsWith(c byte) bool { return len(n.text) > 0 && n.text[0] == c }

// children returns an object's members or an array's elements, as far as they parse.
func (n node) children() (children []node) {
	p := parser{in: n.text}
	value := func(name, path string) error {
		p.peek()
		start := p.at
		err := p.value(0)
		if err == nil {
			children = append(children, node{text: n.text[start:p.at], offset: n.offset + start, name: name, path: path})
		}
		p.out = p.out[:0]
		return err
	}
	switch p.peek() {
	case '[':
		_ = p.list('[', ']', func() error { return value("", n.path) })
	case '{':
		_ = p.list('{', '}', func() error {
			name, err := p.memberName()
			if err != nil {
				return err
			}
			return value(name, joinPath(n.path, name))
		})
	}
	return children
}

// memberName reads a name and its colon.
func (p *parser) memberName() (name string, err error) {
	p.peek()
	start := p.at
	if err := p.string(); err != nil {
		return "", err
	}
	quoted := p.in[start:p.at]
	p.take(':')
	if quoted[0] == '"' && bytes.IndexByte(quoted, '\\') < 0 && utf8.Valid(quoted) {
		return string(quoted[1 : len(quoted)-1]), nil
	}
	var unescaped string
	err = json.Unmarshal(quoted, &unescaped)
	return unescaped, err
}

func joinPath(path, name string) string {
	if path == "" {
		return name
	}
	return path + "." + name
}

// walk shows visit each value with the type that encoding/json would decode it
// into. It does not enter an interface, or a type that decodes itself.
func (n node) walk(t reflect.Type, visit func(n node, t reflect.Type)) {
	t = pointee(t)
	visit(n, t)
	if decodesItself(t) {
		return
	}
	switch t.Kind() {
	case reflect.Slice, reflect.Array, reflect.Map:
		for _, child := range n.children() {
			child.walk(t.Elem(), visit)
		}
	case reflect.Struct:
		fields := fieldsOf(t)
		for _, child := range n.children() {
			if i := fieldFor(fields, child.name); i >= 0 {
				child.walk(fields[i].typ, visit)
			}
		}
	}
}

// isPlainStruct reports whether encoding/json itself fills a t from the object n.
func (n node) isPlainStruct(t reflect.Type) bool {
	return t.Kind() == reflect.Struct && !decodesItself(t) && n.startsWith('{')
}
