// Package broker has what Semel needs of JetStream beyond the client library.
//
// A worker's side of it is the [Feed]: durable.go binds it, feed.go pulls, acks.go
// answers, earlier.go goes back for a new handler, and watch.go notices what NATS does not report. The other files are
// questions to a stream or a durable.
package broker

import (
	"fmt"

	"github.com/nats-io/nats.go/jetstream"
)

// CheckVersion refuses a server that is too old. A version that it cannot read
// passes.
func CheckVersion(version string) error {
	var major, minor int
	if _, err := fmt.Sscanf(version, "%d.%d", &major, &minor); err == nil && (major < 2 || major == 2 && minor < 10) {
		return fmt.Errorf("the server is NATS %s, and Semel needs 2.10 or later", version)
	}
	return nil
}

// APIPrefix is what the subjects of js's API start with, up to and with the dot.
func APIPrefix(js jetstream.JetStream) string {
	switch opts := js.Options(); {
	case opts.Domain != "":
		return "$JS." + opts.Domain + ".API."
	case opts.APIPrefix == "":
		return jetstream.DefaultAPIPrefix
	case opts.APIPrefix[len(opts.APIPrefix)-1] != '.':
		return opts.APIPrefix + "."
	default:
		return opts.APIPrefix
	}
}
