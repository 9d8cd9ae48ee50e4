-- What the watermark becomes when a worker returns, if an inbox has purged in its place.
ALTER TABLE {schema}.consumers ADD COLUMN return_watermark timestamptz;
