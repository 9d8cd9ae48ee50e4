package admin

import "github.com/semel/semel/internal/pg"

const placeColumns = `id, stream, stream_seq, scope, key, hop, parent, subject`

// sentPlaces is where the streams stored the messages that Semel still knows of.
const sentPlaces = `(SELECT ` + placeColumns + ` FROM {schema}.relay_sent UNION ALL SELECT ` + placeColumns + ` FROM {schema}.admin_erased_messages)`

// keepPlaces remembers where a selection's messages are, except those that are gone, so that a later
// erasure can delete them.
func keepPlaces(b *pg.Batch, e erasureSelection, gone []string) {
	b.Queue(`INSERT INTO {schema}.admin_erased_messages (`+placeColumns+`) SELECT `+placeColumns+` FROM {schema}.relay_sent t
		WHERE `+ofKeyOrSender+` AND id::text NOT IN (SELECT unnest($3::text[])) ON CONFLICT (id) DO NOTHING`, e.Scope, e.Keys, gone)
	b.Queue(`DELETE FROM {schema}.admin_erased_messages WHERE id = ANY ($1::text[]::uuid[])`, gone)
}
