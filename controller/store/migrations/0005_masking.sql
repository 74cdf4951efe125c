-- Text is masked before it is stored, so a secret is kept only while a record names its set. The rows of `secrets`,
-- and the runs whose `automatic` is -1, are converted by store/upgrade.rs, since that takes the storage key.

CREATE TABLE secret_sets (
    -- A keyed hash of the set's id.
    name TEXT PRIMARY KEY,
    record BYTEA NOT NULL
);

-- How many of the node's bytes the stored log stands for. Masking makes that differ from `log_length`.
ALTER TABLE attempts ADD COLUMN received BIGINT NOT NULL DEFAULT 0;

-- A log that may hold an unknown secret output is no longer stored. A node sends that of an open attempt again.
DELETE FROM log_chunks WHERE (run, step, node, number) IN (SELECT run, step, node, number FROM attempts WHERE withheld = 1);
UPDATE attempts SET log_length = 0 WHERE withheld = 1;
UPDATE attempts SET received = log_length;

-- 1 for a run that the controller started by itself. Each kind is pruned by itself.
ALTER TABLE runs ADD COLUMN automatic BIGINT NOT NULL DEFAULT -1;
