-- Requests to `semel mcp` for a tool that writes. The call itself is a row of
-- effects, which several requests may share. These rows say whether its answer
-- reached the client, and are kept for two days.
CREATE TABLE {schema}.tool_requests (
    id       uuid PRIMARY KEY,
    at       timestamptz NOT NULL DEFAULT clock_timestamp(),
    effect   uuid NOT NULL,
    caller   uuid NOT NULL, -- hash of the upstream and the principal
    handle   uuid NOT NULL, -- hash of the session and the request's id, by which a client cancels
    sent     boolean NOT NULL, -- it was this request that went to the upstream
    state    text NOT NULL, -- waiting, answered, left or refused
    ended_at timestamptz
);
CREATE INDEX tool_requests_by_age ON {schema}.tool_requests (at);
CREATE INDEX tool_requests_by_effect ON {schema}.tool_requests (effect, at);
CREATE INDEX tool_requests_by_handle ON {schema}.tool_requests (handle, at);
CREATE INDEX tool_requests_sent ON {schema}.tool_requests (caller, at) WHERE sent;
