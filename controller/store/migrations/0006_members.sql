-- Each node that a stack knows has a row of its own, so that one node's change does not rewrite every member.
CREATE TABLE members (
    stack TEXT NOT NULL,
    node TEXT NOT NULL,
    record BYTEA NOT NULL,
    PRIMARY KEY (stack, node)
);

-- The migration whose form the record has. A record of 4 still holds its members. They are moved out by
-- store/src/upgrade/members.rs, since that takes the storage key.
ALTER TABLE stacks ADD COLUMN format BIGINT NOT NULL DEFAULT 4;
