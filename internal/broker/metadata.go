package broker

import "strconv"

// OwnerKey is the metadata by which Semel knows a durable that it created, and may
// change. Its value is the consumer's name.
const OwnerKey = "semel.consumer"

// Since214 reports whether the metadata of a stream or a durable comes from NATS 2.14 or later.
func Since214(metadata map[string]string) bool {
	const apiLevel = 4
	level, _ := strconv.Atoi(metadata["_nats.level"]) // An old server gives none.
	return level >= apiLevel
}
