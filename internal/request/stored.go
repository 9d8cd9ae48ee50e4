package request

import (
	"encoding/binary"
	"maps"
	"slices"
)

// The first byte of a stored response says how to read the rest.
const (
	FormatHTTP = 1
	FormatGRPC = 2
	// FormatInLedger has no rest. The response is the output of the proxy's call.
	FormatInLedger = 3
)

// Stored is a response as the inbox keeps it. After the format byte come the
// status, the header, the trailer, the type and the body. Numbers are varints,
// and a string or a list lies behind its length, so that any bytes survive.
type Stored struct {
	Status          int
	Header, Trailer map[string][]string
	// Type names the protobuf message in Body.
	Type string
	Body []byte
}

// Encode returns the stored form, which is the same for equal responses.
func (s *Stored) Encode(format byte) []byte {
	b := append(make([]byte, 0, 256+len(s.Body)), format)
	number := func(n int) { b = binary.AppendUvarint(b, uint64(n)) }
	text := func(s string) { number(len(s)); b = append(b, s...) }
	number(s.Status)
	for _, fields := range [...]map[string][]string{s.Header, s.Trailer} {
		number(len(fields))
		for _, name := range slices.Sorted(maps.Keys(fields)) {
			text(name)
			number(len(fields[name]))
			for _, value := range fields[name] {
				text(value)
			}
		}
	}
	text(s.Type)
	number(len(s.Body))
	return append(b, s.Body...)
}

// Decode reads what Encode wrote in the same format, or returns nil.
func Decode(format byte, data []byte) *Stored {
	if len(data) == 0 || data[0] != format {
		return nil
	}
	d := decoder{rest: data[1:]}
	s := &Stored{Status: d.number(999), Header: d.fields(), Trailer: d.fields(), Type: string(d.bytes()), Body: d.bytes()}
	if d.damaged || len(d.rest) > 0 {
		return nil
	}
	return s
}

type decoder struct {
	rest    []byte
	damaged bool
}

func (d *decoder) number(limit int) int {
	n, size := binary.Uvarint(d.rest)
	if d.damaged = d.damaged || size <= 0 || n > uint64(limit); d.damaged {
		return 0
	}
	d.rest = d.rest[size:]
	return int(n)
}

func (d *decoder) bytes() (b []byte) {
	n := d.number(len(d.rest))
	if d.damaged = d.damaged || n > len(d.rest); !d.damaged {
		b, d.rest = d.rest[:n], d.rest[n:]
	}
	return b
}

func (d *decoder) fields() map[string][]string {
	fields := map[string][]string{}
	for range d.number(len(d.rest)) {
		name := string(d.bytes())
		fields[name] = nil
		for range d.number(len(d.rest)) {
			fields[name] = append(fields[name], string(d.bytes()))
		}
	}
	return fields
}
