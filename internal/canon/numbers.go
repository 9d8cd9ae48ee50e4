package canon

import (
	"bytes"
	"encoding/json"
	"reflect"
	"strconv"
	"strings"
)

// maxExactFloat is the largest integer up to which a float64 holds them all.
const maxExactFloat = 1 << 53

var interfaceCache typeCache[bool]

func hasInterface(t reflect.Type) bool {
	return interfaceCache.get(t, func(t reflect.Type) bool {
		return anyPart(t, func(t reflect.Type) bool { return t.Kind() == reflect.Interface })
	})
}

// decodeExactly is json.Unmarshal, except that an integer which a float64 might
// round fills an interface as an int64, a uint64 or, beyond those, a json.Number.
func decodeExactly(data []byte, into any) error {
	if into == nil || !hasInterface(reflect.TypeOf(into)) || !hasLongNumber(data) || !json.Valid(data) {
		return json.Unmarshal(data, into)
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	if err := decoder.Decode(into); err != nil {
		return err
	}
	settleNumbers(reflect.ValueOf(into))
	return nil
}

func hasLongNumber(data []byte) bool {
	const digitsOfMaxExactFloat = 16
	run := 0
	for _, c := range data {
		run++
		if c < '0' || c > '9' {
			run = 0
		}
		if run == digitsOfMaxExactFloat {
			return true
		}
	}
	return false
}

// settleNumbers replaces each json.Number that the decoder put in an interface.
func settleNumbers(v reflect.Value) {
	if !hasInterface(v.Type()) || decodesItself(v.Type()) {
		return
	}
	switch v.Kind() {
	case reflect.Interface, reflect.Pointer:
		switch {
		case v.IsNil():
		case v.Kind() == reflect.Interface && v.Elem().Type() == reflect.TypeFor[json.Number]():
			v.Set(reflect.ValueOf(exactNumber(json.Number(v.Elem().String()))))
		default:
			settleNumbers(v.Elem())
		}
	case reflect.Slice, reflect.Array:
		for i := range v.Len() {
			settleNumbers(v.Index(i))
		}
	case reflect.Map:
		for key, value := range v.Seq2() {
			settled := reflect.New(value.Type()).Elem() // A map's values cannot be set in place.
			settled.Set(value)
			settleNumbers(settled)
			v.SetMapIndex(key, settled)
		}
	case reflect.Struct:
		for _, f := range fieldsOf(v.Type()) {
			if value, err := v.FieldByIndexErr(f.index); err == nil {
				settleNumbers(value)
			}
		}
	}
}

// exactNumber goes by the canonical spelling, so that numbers which share a
// fingerprint get one type.
func exactNumber(n json.Number) any {
	approximate, err := n.Float64()
	if err != nil {
		return n
	}
	canonical, _ := JSON([]byte(n))
	digits := string(canonical)
	if strings.Contains(digits, "e") {
		return approximate
	}
	if signed, err := strconv.ParseInt(digits, 10, 64); err == nil {
		if -maxExactFloat <= signed && signed <= maxExactFloat {
			return approximate
		}
		return signed
	}
	if unsigned, err := strconv.ParseUint(digits, 10, 64); err == nil {
		return unsigned
	}
	if strconv.FormatFloat(approximate, 'f', -1, 64) == digits {
		return approximate
	}
	return json.Number(digits)
}

// respellIntegers writes as plain digits the whole numbers, such as 2.0, that are
// to fill an integer of t, and leaves every other byte as it is. What a type that
// decodes itself does with a number cannot be seen, so those count only if asked.
func respellIntegers(document []byte, t reflect.Type, insideDecoders bool) []byte {
	var out []byte
	copied := 0
	var respell func(n node)
	respell = func(n node) {
		if n.startsWith('{') || n.startsWith('[') {
			for _, child := range n.children() {
				respell(child)
			}
			return
		}
		canonical, err := JSON(n.text)
		if err == nil && len(bytes.Trim(canonical, "-0123456789")) == 0 {
			out = append(append(out, document[copied:n.offset]...), canonical...)
			copied = n.offset + len(n.text)
		}
	}
	rootOf(document).walk(t, func(n node, t reflect.Type) {
		zero := reflect.Zero(t)
		isDecoder := decodesItself(t) && t != reflect.TypeFor[json.RawMessage]()
		if zero.CanInt() || zero.CanUint() || insideDecoders && isDecoder {
			respell(n)
		}
	})
	return append(out, document[copied:]...)
}
