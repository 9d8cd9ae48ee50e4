package progress

import (
	"context"
	"slices"

	"github.com/semel/semel/internal/pg"
)

// Row is an event, or with no value a reset. A reset with no stream empties them all.
type Row struct {
	// Cursor is the reader's place after the row.
	Cursor
	Stream string
	Index  int
	Value  []byte
}

// Cursor is a place in a log. The zero value is its start.
type Cursor struct {
	Epoch int
	Seq   int64
}

// Reader goes through one key's log. It is for one goroutine.
type Reader struct {
	hub *Hub
	// token tells it from the other readers of the log.
	log, token pg.ID
	cursor     Cursor
	// lengths has those of the streams as the reader has them. If it has read from the start, the others are empty.
	lengths   map[string]int
	fromStart bool
}

// NewReader returns one whose first rows are those after a place.
func (h *Hub) NewReader(scope, key string, from Cursor) *Reader {
	return &Reader{hub: h, log: logID(scope, key), token: pg.NewToken(), cursor: from, lengths: map[string]int{}, fromStart: from.Seq == 0}
}

// Next returns the next page of rows, and whether more may be stored.
func (r *Reader) Next(ctx context.Context) (rows []Row, more bool, err error) {
	if ctx.Err() != nil {
		return nil, false, ctx.Err()
	}
	p := &page{log: r.log, from: r.cursor}
	// The others who share the round trip need it whether or not this reader stays.
	_, err = r.hub.pages.Do(pg.GatheredWrite[*page]{Item: p, Row: r.token}, func(pages []*page) error {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), roundTrip)
		defer cancel()
		return readPages(ctx, r.hub.db, pages)
	})
	if err != nil {
		return nil, false, err
	}
	if !p.continues && r.cursor.Seq != 0 {
		r.cursor, r.lengths, r.fromStart = Cursor{}, map[string]int{}, true
		rows = append(rows, Row{})
	}
	slices.SortFunc(p.rows, bySeq)
	size := 0
	for _, row := range p.rows {
		r.cursor, size = row.Cursor, size+len(row.Value)
		length, known := r.lengths[row.Stream]
		switch {
		case row.Value != nil:
			r.lengths[row.Stream] = row.Index + 1
		case (known || r.fromStart) && length <= row.Index:
			continue // The reader never had what it cuts.
		default:
			r.lengths[row.Stream] = row.Index
		}
		rows = append(rows, row)
	}
	return rows, len(p.rows) == pageRows || size >= pageBytes, nil
}

// page is one reader's question and its answer.
type page struct {
	log  pg.ID
	from Cursor
	// continues is false if the log does not have that place. The rows are then from its start.
	continues bool
	rows      []Row
}
