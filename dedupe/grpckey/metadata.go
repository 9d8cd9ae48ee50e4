package grpckey

import (
	"maps"
	"strings"

	"google.golang.org/grpc/metadata"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/request"
)

// binary ends the name of metadata that may hold more than printable ASCII.
const binary = "-bin"

// identityName reports whether metadata of this name is part of an identity.
func identityName(name string) bool {
	plain := strings.TrimSuffix(name, binary)
	return request.Claim(name) || strings.EqualFold(plain, semel.HeaderKey) || strings.EqualFold(plain, semel.HeaderHop)
}

// identityOf returns the identity's part of md under the names of the headers.
func identityOf(md metadata.MD) map[string][]string {
	header := map[string][]string{}
	for name, values := range md {
		if identityName(name) {
			name = strings.TrimSuffix(name, binary)
			header[name] = append(header[name], values...)
		}
	}
	return header
}

// setIdentity writes id into md, in place of any identity that it held.
func setIdentity(md metadata.MD, id semel.Identity) {
	maps.DeleteFunc(md, func(name string, _ []string) bool { return identityName(name) })
	header := map[string][]string{}
	id.SetHeader(header)
	for name, values := range header {
		if strings.ContainsFunc(values[0], func(r rune) bool { return r > '~' }) {
			name += binary
		}
		md.Set(name, values...)
	}
}
