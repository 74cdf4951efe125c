CREATE TABLE events (
    sequence BIGINT PRIMARY KEY,
    record BYTEA NOT NULL
);

CREATE TABLE webhooks (
    name TEXT PRIMARY KEY,
    record BYTEA NOT NULL
);

-- The health of each member of a stack.
CREATE TABLE conditions (
    stack TEXT NOT NULL,
    node TEXT NOT NULL,
    record BYTEA NOT NULL,
    PRIMARY KEY (stack, node)
);

CREATE TABLE feeds (
    name TEXT PRIMARY KEY,
    record BYTEA NOT NULL
);

CREATE TABLE documents (
    -- A keyed hash of the digest.
    name TEXT PRIMARY KEY,
    record BYTEA NOT NULL
);
