package sqltx

import (
	"database/sql"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
)

// guestRows is the rows of a *sql.Tx, put back into Postgres's text so that pgx can scan them.
type guestRows struct {
	// Rows is nil, as Tx is in guest.
	pgx.Rows
	types   *pgtype.Map
	fields  []pgconn.FieldDescription
	left    [][][]byte
	current [][]byte
	count   int
	err     error
}

func (r *guestRows) read(rows *sql.Rows, err error) error {
	if err != nil {
		return err
	}
	defer rows.Close()
	columns, err := rows.ColumnTypes()
	if err != nil {
		return err
	}
	values, targets := make([]any, len(columns)), make([]any, len(columns))
	for i, column := range columns {
		field := pgconn.FieldDescription{Name: column.Name(), DataTypeOID: pgtype.TextOID}
		if known, ok := r.types.TypeForName(strings.ToLower(column.DatabaseTypeName())); ok {
			field.DataTypeOID = known.OID
		}
		r.fields, targets[i] = append(r.fields, field), &values[i]
	}
	for rows.Next() {
		if err := rows.Scan(targets...); err != nil {
			return err
		}
		row := make([][]byte, len(values))
		for i, value := range values {
			if row[i], err = r.text(r.fields[i].DataTypeOID, value); err != nil {
				return err
			}
		}
		r.left = append(r.left, row)
	}
	r.count = len(r.left)
	return rows.Err()
}

func (r *guestRows) text(oid uint32, value any) ([]byte, error) {
	if text, isBytes := value.([]byte); isBytes && oid != pgtype.ByteaOID {
		return text, nil
	}
	return r.types.Encode(oid, pgx.TextFormatCode, value, []byte{})
}

func (r *guestRows) Next() bool {
	if r.err != nil || len(r.left) == 0 {
		return false
	}
	r.current, r.left = r.left[0], r.left[1:]
	return true
}

func (r *guestRows) Scan(targets ...any) error {
	if len(targets) == 1 {
		if whole, ok := targets[0].(pgx.RowScanner); ok {
			return whole.ScanRow(r)
		}
	}
	return pgx.ScanRow(r.types, r.fields, r.current, targets...)
}

func (r *guestRows) CommandTag() pgconn.CommandTag {
	return pgconn.NewCommandTag(fmt.Sprint("SELECT ", r.count))
}

func (*guestRows) Close()                                         {}
func (r *guestRows) Err() error                                   { return r.err }
func (r *guestRows) FieldDescriptions() []pgconn.FieldDescription { return r.fields }
func (r *guestRows) RawValues() [][]byte                          { return r.current }

type firstRow struct{ rows *guestRows }

func (r firstRow) Scan(targets ...any) error {
	switch {
	case r.rows.Next():
		return r.rows.Scan(targets...)
	case r.rows.err != nil:
		return r.rows.err
	}
	return pgx.ErrNoRows
}
