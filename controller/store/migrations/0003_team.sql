CREATE TABLE operators (
    name TEXT PRIMARY KEY,
    record BYTEA NOT NULL
);

-- Each kind of the audit, or '' for the fleet's events. Each series is pruned by itself, so that no flood of one
-- pushes out another.
ALTER TABLE events ADD COLUMN series TEXT NOT NULL DEFAULT '';
CREATE INDEX events_by_series ON events (series, sequence);
