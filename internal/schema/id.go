package schema

import (
	"strconv"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/kit/digest"
	"github.com/semel/semel/internal/pg"
)

// KeyPrefix is how many leading bytes of a task's id depend on its key alone.
const KeyPrefix = 5

// TaskID is the id of a key's rows in keys and pending.
func TaskID(consumer string, id semel.Identity) pg.ID {
	task := pg.HashID("semel/task/v1", consumer, id.Scope, id.Key, id.Hop)
	prefix := digest.Sum("semel/prefix/v1", id.Key)
	copy(task[:KeyPrefix], prefix[:])
	return task
}

// KeyRange is true for the ids of the key that the SQL expression gives, in any
// consumer, scope and hop. It repeats in SQL the prefix that TaskID makes.
func KeyRange(id, key string) string {
	prefix := `encode(substr(sha256(decode('0000000f', 'hex') || 'semel/prefix/v1'::bytea ||
		int4send(octet_length(` + key + `)) || convert_to(` + key + `, 'UTF8')), 1, 5), 'hex')`
	return id + ` BETWEEN rpad(` + prefix + `, 32, '0')::uuid AND rpad(` + prefix + `, 32, 'f')::uuid`
}

// AsideID is the id of a message that is parked without holding a key. The
// time tells apart the messages of a stream that was made anew.
func AsideID(consumer string, m *Message) pg.ID {
	return pg.HashID("semel/aside/v1", consumer, m.Stream, strconv.FormatUint(m.Sequence, 10),
		strconv.FormatInt(m.StoredAt.UnixMicro(), 10))
}
