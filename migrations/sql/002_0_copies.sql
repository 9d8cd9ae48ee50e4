-- The workers and relays that are running, for doctor. Each renews its own row,
-- deletes it on stopping, and deletes those that have long lapsed.
CREATE TABLE {schema}.copies (
    id             uuid PRIMARY KEY,
    kind           text NOT NULL, -- worker or relay
    consumer       text NOT NULL, -- empty for a relay
    version        text NOT NULL, -- of the Semel module
    schema_version integer NOT NULL, -- the schema version that it needs
    host           text NOT NULL,
    pid            integer NOT NULL,
    started_at     timestamptz NOT NULL DEFAULT now(),
    alive_until    timestamptz NOT NULL
);
