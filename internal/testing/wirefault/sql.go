package wirefault

import (
	"regexp"
	"strings"
)

var dollarQuote = regexp.MustCompile(`^\$([A-Za-z_]\w*)?\$`)

// statementVerbs returns the first word of each statement, in upper case. It
// knows enough SQL not to take the inside of a literal, a comment or a function
// body for a statement.
func statementVerbs(sql string) (verbs []string) {
	atStart := true
	for sql != "" {
		token := sql[:tokenLength(sql)]
		sql = sql[len(token):]
		switch {
		case token == ";":
			atStart = true
		case atStart && isWordByte(token[0]):
			verbs, atStart = append(verbs, strings.ToUpper(token)), false
		}
	}
	return verbs
}

func tokenLength(sql string) int {
	// through gives the length up to the end of closer, looked for from offset on.
	through := func(offset int, closer string) int {
		if i := strings.Index(sql[offset:], closer); i >= 0 {
			return offset + i + len(closer)
		}
		return len(sql)
	}
	switch c := sql[0]; {
	case c == '\'', c == '"':
		return through(1, sql[:1]) // A doubled quote reads as two literals.
	case c == '$':
		if tag := dollarQuote.FindString(sql); tag != "" {
			return through(len(tag), tag)
		}
	case strings.HasPrefix(sql, "--"):
		return through(2, "\n")
	case strings.HasPrefix(sql, "/*"):
		return through(2, "*/")
	case strings.HasPrefix(sql, "E'"), strings.HasPrefix(sql, "e'"):
		n := 2
		for ; n < len(sql) && sql[n] != '\''; n++ {
			if sql[n] == '\\' {
				n++
			}
		}
		return min(n+1, len(sql))
	case isWordByte(c):
		n := 1
		for n < len(sql) && (isWordByte(sql[n]) || sql[n] == '$') {
			n++
		}
		return n
	}
	return 1
}

func isWordByte(c byte) bool {
	return c == '_' || c >= 0x80 || '0' <= c && c <= '9' || 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z'
}
