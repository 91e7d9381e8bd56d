-- The ASCII of "Dept".
PRAGMA application_id = 1147498612;

CREATE TABLE runs (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    status TEXT NOT NULL,
    agent TEXT NOT NULL,
    prompt TEXT NOT NULL,
    session TEXT,
    started_at INTEGER NOT NULL,
    updated_at INTEGER NOT NULL,
    usage TEXT NOT NULL,
    length INTEGER NOT NULL,
    -- Who wrote last: the name of a lock file, and one of that process's writers.
    process TEXT NOT NULL,
    writer INTEGER NOT NULL,
    -- The last of the session's messages, and the last but one of the input's.
    earlier INTEGER,
    input INTEGER
) STRICT;
CREATE INDEX runs_by_status ON runs (status);
CREATE INDEX runs_by_session ON runs (session) WHERE session IS NOT NULL;
CREATE INDEX runs_by_earlier ON runs (earlier) WHERE earlier IS NOT NULL;
CREATE INDEX runs_by_input ON runs (input) WHERE input IS NOT NULL;

CREATE TABLE entries (
    run INTEGER NOT NULL,
    position INTEGER NOT NULL,
    at INTEGER NOT NULL,
    checksum INTEGER NOT NULL,
    record TEXT NOT NULL,
    UNIQUE (run, position)
) STRICT;

-- Conversations that begin alike share their rows. A first message has no parent.
CREATE TABLE messages (
    id INTEGER PRIMARY KEY,
    parent INTEGER,
    text INTEGER NOT NULL,
    checksum INTEGER NOT NULL
) STRICT;
CREATE INDEX messages_by_parent ON messages (parent);
CREATE INDEX messages_by_text ON messages (text, parent);

CREATE TABLE texts (
    id INTEGER PRIMARY KEY,
    checksum INTEGER NOT NULL,
    json TEXT NOT NULL
) STRICT;
CREATE INDEX texts_by_checksum ON texts (checksum);
