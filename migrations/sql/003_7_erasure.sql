-- Where the messages are whose copies an erasure has deleted from relay_sent, and which it left
-- in their streams. A later erasure that deletes them removes these rows. Only the owner needs it.
CREATE TABLE {schema}.admin_erased_messages (
    id         uuid PRIMARY KEY,
    stream     text NOT NULL,
    stream_seq bigint NOT NULL,
    scope      text NOT NULL,
    key        text NOT NULL,
    hop        text NOT NULL,
    parent     text NOT NULL,
    subject    text NOT NULL
);
CREATE INDEX erased_messages_by_parent ON {schema}.admin_erased_messages (parent);
