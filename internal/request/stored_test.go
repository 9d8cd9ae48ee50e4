package request

import (
	"bytes"
	"reflect"
	"testing"
)

func TestStoredFormatIsPinned(t *testing.T) {
	s := &Stored{Status: 201, Header: map[string][]string{"B": {"1", "\xff"}, "A": nil}, Trailer: map[string][]string{}, Type: "t", Body: []byte("ok")}
	want := []byte("\x01\xc9\x01" + "\x02\x01A\x00\x01B\x02\x011\x01\xff" + "\x00" + "\x01t" + "\x02ok")
	if got := s.Encode(FormatHTTP); !bytes.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	if got := Decode(FormatHTTP, want); !reflect.DeepEqual(got, s) {
		t.Errorf("got %+v, want %+v", got, s)
	}
	for n := range want {
		if Decode(FormatHTTP, want[:n]) != nil {
			t.Errorf("the first %d bytes decode", n)
		}
	}
	if Decode(FormatGRPC, want) != nil || Decode(FormatHTTP, append(want, 0)) != nil {
		t.Error("another format, or a longer response, decodes")
	}
}

func FuzzStored(f *testing.F) {
	f.Add((&Stored{Status: 200, Header: map[string][]string{"A": {"b"}}, Body: []byte("c")}).Encode(FormatHTTP))
	f.Fuzz(func(t *testing.T, data []byte) {
		if s := Decode(FormatHTTP, data); s != nil && !reflect.DeepEqual(Decode(FormatHTTP, s.Encode(FormatHTTP)), s) {
			t.Errorf("%+v does not survive being stored", s)
		}
	})
}
