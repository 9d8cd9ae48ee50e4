-- What a handler counts in a fingerprint, for a server that tells a repeat from a conflict before it publishes.
ALTER TABLE {schema}.task_routes ADD fields text[] NOT NULL DEFAULT '{}',
    ADD own_form boolean NOT NULL DEFAULT false; -- its codec has a canonical form, which only a worker can compute
