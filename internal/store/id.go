package store

import (
	"crypto/rand"
	"encoding/binary"
	"strconv"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/semel/semel"
	"github.com/semel/semel/internal/digest"
)

// ID is a row's id or a token. The zero ID is NULL.
type ID [16]byte

// KeyPrefix is how many leading bytes of a task's id depend on its key alone.
const KeyPrefix = 5

// TaskID is the id of a key's rows in keys and pending.
func TaskID(consumer string, id semel.Identity) ID {
	task := hashID("semel/task/v1", consumer, id.Scope, id.Key, id.Hop)
	prefix := digest.Sum("semel/prefix/v1", id.Key)
	copy(task[:KeyPrefix], prefix[:])
	return task
}

// keyRange is true for the ids of the key that the SQL expression gives, in any
// consumer, scope and hop. It repeats in SQL the prefix that TaskID makes.
func keyRange(id, key string) string {
	prefix := `encode(substr(sha256(decode('0000000f', 'hex') || 'semel/prefix/v1'::bytea ||
		int4send(octet_length(` + key + `)) || convert_to(` + key + `, 'UTF8')), 1, 5), 'hex')`
	return id + ` BETWEEN rpad(` + prefix + `, 32, '0')::uuid AND rpad(` + prefix + `, 32, 'f')::uuid`
}

// AsideID is the id of a message that is parked without holding a key. The
// time tells apart the messages of a stream that was made anew.
func AsideID(consumer string, m *Message) ID {
	return hashID("semel/aside/v1", consumer, m.Stream, strconv.FormatUint(m.Sequence, 10),
		strconv.FormatInt(m.StoredAt.UnixMicro(), 10))
}

// EffectID is the id of an effect's record, and the reference of its calls.
func EffectID(name, scope, key, label string) ID {
	return hashID("semel/effect/v1", name, scope, key, label).asUUID()
}

// UndoID is the id of the record of an effect's undo.
func UndoID(effect ID) ID { return hashID("semel/undo/v1", effect.String()).asUUID() }

// MemoID is the id of a task's memo.
func MemoID(consumer string, id semel.Identity, name string) ID {
	return hashID("semel/memo/v1", consumer, id.Scope, id.Key, id.Hop, name)
}

// LikenessID is what two calls share if they may be look-alikes.
func LikenessID(name, scope string, exact []string) ID {
	return hashID("semel/likeness/v1", append([]string{name, scope}, exact...)...)
}

// NewToken returns a random ID.
func NewToken() (id ID) {
	_, _ = rand.Read(id[:]) // It never fails.
	return id
}

// NewMessageID returns 80 random bits behind the time, which keeps new rows
// together in the index.
func NewMessageID() ID {
	id := NewToken()
	binary.BigEndian.PutUint64(id[:], uint64(time.Now().UnixMilli())<<16|uint64(binary.BigEndian.Uint16(id[6:])))
	return id
}

func hashID(domain string, parts ...string) ID {
	sum := digest.Sum(domain, parts...)
	return ID(sum[:16])
}

// asUUID sets the bits of a version 4 UUID, for providers that check them.
func (id ID) asUUID() ID {
	id[6], id[8] = id[6]&0x0f|0x40, id[8]&0x3f|0x80
	return id
}

// IsZero reports whether id is unset.
func (id ID) IsZero() bool { return id == ID{} }

func (id ID) String() string { return uuid.UUID(id).String() }

// ScanUUID lets pgx read a uuid column into id.
func (id *ID) ScanUUID(v pgtype.UUID) error {
	*id = v.Bytes
	return nil
}

// arg is id in a type that pgx can send in every query mode.
func (id ID) arg() pgtype.UUID { return pgtype.UUID{Bytes: id, Valid: !id.IsZero()} }

func idArgs(ids []ID) []pgtype.UUID {
	args := make([]pgtype.UUID, len(ids))
	for i, id := range ids {
		args[i] = id.arg()
	}
	return args
}
