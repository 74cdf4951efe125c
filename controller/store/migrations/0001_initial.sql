-- Only SQL that both SQLite and PostgreSQL take. A column exists where a query needs it; the rest of
-- a record is JSON in `record`, with the form of the types in scheduler/records.rs.
-- Every BYTEA is sealed with the controller's storage key, as store/seal.rs describes.

-- Counts the commits. A file beside the database repeats the number, so that a database that has lost some is noticed.
CREATE TABLE commits (
    total BIGINT NOT NULL
);
INSERT INTO commits VALUES (0);

CREATE TABLE tokens (
    digest TEXT PRIMARY KEY,
    record BYTEA NOT NULL
);

CREATE TABLE nodes (
    name TEXT PRIMARY KEY,
    record BYTEA NOT NULL
);

CREATE TABLE stacks (
    name TEXT PRIMARY KEY,
    record BYTEA NOT NULL
);

CREATE TABLE revisions (
    stack TEXT NOT NULL,
    number BIGINT NOT NULL,
    -- A stoker.v1.Bundle.
    bundle BYTEA NOT NULL,
    params BYTEA NOT NULL,
    PRIMARY KEY (stack, number)
);

CREATE TABLE revision_blobs (
    stack TEXT NOT NULL,
    number BIGINT NOT NULL,
    blob TEXT NOT NULL,
    PRIMARY KEY (stack, number, blob),
    FOREIGN KEY (stack, number) REFERENCES revisions ON DELETE CASCADE
);

CREATE TABLE placements (
    stack TEXT NOT NULL,
    node TEXT NOT NULL,
    step TEXT NOT NULL,
    record BYTEA NOT NULL,
    PRIMARY KEY (stack, node, step)
);

CREATE TABLE secrets (
    -- A keyed hash of the record.
    name TEXT PRIMARY KEY,
    record BYTEA NOT NULL,
    -- If the secret is a blob's content, its name.
    blob TEXT
);

CREATE TABLE runs (
    id TEXT PRIMARY KEY,
    sequence BIGINT NOT NULL UNIQUE,
    -- NULL for a command.
    stack TEXT,
    ended_at BIGINT,
    record BYTEA NOT NULL
);
CREATE INDEX runs_of_stack ON runs (stack, sequence);
CREATE INDEX unfinished_runs ON runs (sequence) WHERE ended_at IS NULL;

CREATE TABLE tasks (
    run TEXT NOT NULL REFERENCES runs ON DELETE CASCADE,
    step BIGINT NOT NULL,
    node TEXT NOT NULL,
    record BYTEA NOT NULL,
    PRIMARY KEY (run, step, node)
);

CREATE TABLE attempts (
    run TEXT NOT NULL REFERENCES runs ON DELETE CASCADE,
    step BIGINT NOT NULL,
    node TEXT NOT NULL,
    number BIGINT NOT NULL,
    step_name TEXT NOT NULL,
    log_length BIGINT NOT NULL,
    -- 1 while the log may hold a secret output that is not known.
    withheld BIGINT NOT NULL,
    -- NULL until the node has said how it ended.
    result BYTEA,
    -- 1 once its node has been removed.
    former BIGINT NOT NULL,
    PRIMARY KEY (run, step, node, number)
);
CREATE INDEX open_attempts ON attempts (run) WHERE result IS NULL AND former = 0;

CREATE TABLE log_chunks (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    node TEXT NOT NULL,
    number BIGINT NOT NULL,
    start BIGINT NOT NULL,
    data BYTEA NOT NULL,
    PRIMARY KEY (run, step, node, number, start),
    FOREIGN KEY (run, step, node, number) REFERENCES attempts ON DELETE CASCADE
);

CREATE TABLE blobs (
    -- A keyed hash of the digest, since the plain digest of a short secret gives it away.
    name TEXT PRIMARY KEY,
    size BIGINT NOT NULL,
    -- 1 once its stored chunks have been found to have the digest.
    whole BIGINT NOT NULL,
    -- When a client last asked after it, to within an hour.
    asked_at BIGINT NOT NULL
);

CREATE TABLE blob_chunks (
    blob TEXT NOT NULL REFERENCES blobs ON DELETE CASCADE,
    start BIGINT NOT NULL,
    data BYTEA NOT NULL,
    PRIMARY KEY (blob, start)
);
