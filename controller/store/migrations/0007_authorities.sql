-- At most one row. Until the authority is first rotated there is none, and the state folder has the only key.
CREATE TABLE authorities (
    name TEXT PRIMARY KEY,
    record BYTEA NOT NULL
);
