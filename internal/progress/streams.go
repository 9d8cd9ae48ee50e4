package progress

import "context"

// Streams has the values of each stream, by its name.
type Streams map[string][][]byte

// Apply does what a reader must do with a row.
func (s Streams) Apply(row Row) {
	if row.Stream == "" {
		clear(s)
		return
	}
	values := s[row.Stream]
	if values = values[:min(row.Index, len(values))]; row.Value != nil {
		values = append(values, row.Value)
	}
	s[row.Stream] = values
}

// CatchUp applies all the rows that are stored after the reader's place.
func (r *Reader) CatchUp(ctx context.Context, into Streams) error {
	for {
		rows, more, err := r.Next(ctx)
		for _, row := range rows {
			into.Apply(row)
		}
		if !more {
			return err
		}
	}
}
