-- The fingerprint of an HTTP request's content, whatever its encoding. It is NULL
-- where it would equal the fingerprint of the request's bytes. That one stays the
-- key's own, so that copies of every release agree on it.
ALTER TABLE {schema}.keys ADD content_fingerprint bytea;
