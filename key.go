package semel

import (
	"errors"
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/google/uuid"

	"github.com/semel/semel/internal/kit/digest"
)

// MaxKeyLength is the most bytes in a key, a scope or a hop.
const MaxKeyLength = 255

// NewKey returns a random key. Make it once, where the intent starts, and send
// the same key with every retry.
func NewKey() string { return uuid.NewString() }

// DeriveKey returns the key for the given parts, the same in every process and
// release. The parts should name the intent ("refund", orderID), and never
// hold a time or an attempt number.
func DeriveKey(parts ...string) string { return digest.Hex("semel/key/v1", parts...) }

// checkPart says what keeps s from being one part of an identity.
func checkPart(s string) error {
	switch {
	case len(s) > MaxKeyLength:
		return fmt.Errorf("is %d bytes long, and the limit is %d", len(s), MaxKeyLength)
	case !utf8.ValidString(s):
		return errors.New("is not valid UTF-8")
	case strings.ContainsFunc(s, unicode.IsControl):
		return errors.New("holds a control character")
	}
	return nil
}

// unquote reads a header value that is bare, or quoted as in RFC 8941.
func unquote(value string) (string, error) {
	value = strings.Trim(value, " \t\r\n")
	if !strings.HasPrefix(value, `"`) {
		return value, nil
	}
	var b strings.Builder
	for i := 1; i < len(value); i++ {
		switch value[i] {
		case '"':
			if i != len(value)-1 {
				return "", errors.New("has text after its closing quote")
			}
			return b.String(), nil
		case '\\':
			if i++; i == len(value) || value[i] != '"' && value[i] != '\\' {
				return "", errors.New(`has an escape other than \" or \\`)
			}
		}
		b.WriteByte(value[i])
	}
	return "", errors.New("has no closing quote")
}

// quote leaves s bare unless a transport would trim it or unquote misread it.
func quote(s string) string {
	if !strings.HasPrefix(s, `"`) && strings.TrimSpace(s) == s {
		return s
	}
	return `"` + strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(s) + `"`
}
