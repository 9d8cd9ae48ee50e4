package pg

import (
	"crypto/rand"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/semel/semel/internal/kit/digest"
)

// ID is a row's id or a token. The zero ID is NULL.
type ID [16]byte

// NewToken returns a random ID.
func NewToken() (id ID) {
	_, _ = rand.Read(id[:]) // It never fails.
	return id
}

// HashID derives an ID. Stored rows have these, so a domain and its parts never change.
func HashID(domain string, parts ...string) ID {
	sum := digest.Sum(domain, parts...)
	return ID(sum[:16])
}

// AsUUID sets the bits of a version 4 UUID, for providers that check them.
func (id ID) AsUUID() ID {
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

// Arg is id in a type that pgx can send in every query mode.
func (id ID) Arg() pgtype.UUID { return pgtype.UUID{Bytes: id, Valid: !id.IsZero()} }

// IDArgs is [ID.Arg] for an array.
func IDArgs(ids []ID) []pgtype.UUID { return ColumnOf(ids, ID.Arg) }
