package sqltx

import (
	"bytes"
	"database/sql/driver"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
)

// binaryTypes are those that database/sql has a Go type for, and whose text depends on the
// session's settings. All others come as text, which is what a sql.Scanner expects.
var binaryTypes = pgx.QueryResultFormatsByOID{
	pgtype.ByteaOID: pgx.BinaryFormatCode, pgtype.Float4OID: pgx.BinaryFormatCode, pgtype.Float8OID: pgx.BinaryFormatCode,
	pgtype.DateOID: pgx.BinaryFormatCode, pgtype.TimestampOID: pgx.BinaryFormatCode, pgtype.TimestamptzOID: pgx.BinaryFormatCode,
}

// result is all the rows of a query. They are read at once, so that the connection is free for
// other statements meanwhile, as a *sql.DB's users expect, and for Semel when the handler returns.
type result struct {
	names, types []string
	rows         [][]driver.Value
}

func readAll(rows pgx.Rows, types *pgtype.Map) (*result, error) {
	defer rows.Close()
	more := rows.Next() // Without a prepared statement, only this brings the fields.
	fields, r := slices.Clone(rows.FieldDescriptions()), new(result)
	for _, field := range fields {
		name := strconv.Itoa(int(field.DataTypeOID))
		if known, ok := types.TypeForOID(field.DataTypeOID); ok {
			name = strings.ToUpper(known.Name)
		}
		r.names, r.types = append(r.names, field.Name), append(r.types, name)
	}
	for ; more; more = rows.Next() {
		row := make([]driver.Value, len(fields))
		for i, raw := range rows.RawValues() {
			var err error
			if row[i], err = decode(types, fields[i], raw); err != nil {
				return nil, err
			}
		}
		r.rows = append(r.rows, row)
	}
	return r, rows.Err()
}

// decode gives the values that pgx's driver does.
func decode(types *pgtype.Map, field pgconn.FieldDescription, raw []byte) (driver.Value, error) {
	if raw == nil {
		return nil, nil
	}
	switch field.DataTypeOID {
	case pgtype.JSONOID, pgtype.JSONBOID, pgtype.XMLOID:
		return bytes.Clone(raw), nil
	case pgtype.BoolOID, pgtype.Int2OID, pgtype.Int4OID, pgtype.Int8OID, pgtype.OIDOID, pgtype.XIDOID, pgtype.CIDOID,
		pgtype.ByteaOID, pgtype.Float4OID, pgtype.Float8OID, pgtype.DateOID, pgtype.TimestampOID, pgtype.TimestamptzOID:
		known, _ := types.TypeForOID(field.DataTypeOID)
		return known.Codec.DecodeDatabaseSQLValue(types, field.DataTypeOID, field.Format, raw)
	}
	return string(raw), nil
}

func (r *result) Columns() []string                       { return r.names }
func (r *result) ColumnTypeDatabaseTypeName(i int) string { return r.types[i] }
func (*result) Close() error                              { return nil }

func (r *result) Next(into []driver.Value) error {
	if len(r.rows) == 0 {
		return io.EOF
	}
	copy(into, r.rows[0])
	r.rows = r.rows[1:]
	return nil
}
