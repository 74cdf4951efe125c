-- For several controllers on PostgreSQL. Times are milliseconds since the Unix epoch, by the database's clock.

-- One row. Only its holder writes to the other tables, and each of its transactions checks that it still is.
CREATE TABLE lease (
    -- Counts the takings. It is the key, so that a taking waits for the transactions that have checked it, and a renewal does not.
    term BIGINT PRIMARY KEY,
    holder TEXT NOT NULL,
    expires_at BIGINT NOT NULL,
    -- A digest of the keys that the records go with; '' until a controller has opened the database.
    keys TEXT NOT NULL
);
INSERT INTO lease VALUES (0, '', 0, '');

CREATE TABLE controllers (
    name TEXT PRIMARY KEY,
    holder TEXT NOT NULL,
    seen_at BIGINT NOT NULL,
    record BYTEA NOT NULL
);
