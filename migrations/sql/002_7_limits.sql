-- One row for each limit that is in use, or for each of its scopes. Its row lock
-- puts the callers of all copies in one order. The numbers of a limit are in the
-- program, not here. No column that changes has an index.
CREATE TABLE {schema}.limits (
    name         text NOT NULL,
    scope        text NOT NULL, -- empty unless the limit is per scope
    next_at      timestamptz, -- when the next call could start, if there were no burst
    closed_until timestamptz, -- a provider has asked for no calls before this
    return_at    timestamptz, -- when the last task that was parked for the limit is due
    waited       interval NOT NULL DEFAULT '0', -- how long calls were put off, in all
    used_at      timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (name, scope)
) WITH (fillfactor = 50);

-- The calls that are running under a limit on how many may at once.
CREATE TABLE {schema}.permits (
    name       text NOT NULL,
    scope      text NOT NULL,
    token      uuid NOT NULL,
    expires_at timestamptz NOT NULL, -- a live holder renews it
    PRIMARY KEY (name, scope, token)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000, vacuum_truncate = false);
