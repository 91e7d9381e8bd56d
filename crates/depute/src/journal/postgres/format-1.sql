CREATE TABLE depute_format (version integer NOT NULL, id text NOT NULL);
INSERT INTO depute_format VALUES (1, left(gen_random_uuid()::text, 8));

CREATE TABLE depute_runs (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id text NOT NULL UNIQUE,
    status text NOT NULL,
    -- JSON strings, since text may hold a zero byte.
    agent text NOT NULL,
    session text,
    search text NOT NULL,
    info text NOT NULL,
    length bigint NOT NULL,
    -- Who wrote last: the key of a process's advisory lock or 0 for the workers, and one writer.
    process bigint NOT NULL,
    writer bigint NOT NULL,
    -- Of the workers, only the one with the latest claim may write.
    claim bigint NOT NULL DEFAULT 0,
    -- The last of the session's messages, and the last but one of the input's.
    earlier bytea,
    input bytea
) WITH (fillfactor = 80);
CREATE INDEX ON depute_runs (status, number);
CREATE INDEX ON depute_runs USING hash (session);
CREATE INDEX ON depute_runs (earlier) WHERE earlier IS NOT NULL;
CREATE INDEX ON depute_runs (input) WHERE input IS NOT NULL;

CREATE TABLE depute_entries (
    run bigint NOT NULL,
    place bigint NOT NULL,
    at bigint NOT NULL,
    writer bigint NOT NULL,
    record text NOT NULL,
    PRIMARY KEY (run, place)
);

-- Conversations that begin alike share their rows. Each id is a digest of all that it stands for.
CREATE TABLE depute_messages (id bytea PRIMARY KEY, parent bytea, text bytea NOT NULL);
CREATE INDEX ON depute_messages (parent);
CREATE INDEX ON depute_messages (text);
CREATE TABLE depute_texts (id bytea PRIMARY KEY, json text NOT NULL);

-- A run whose process has lost its lock still says that it is running.
CREATE FUNCTION depute_status(status text, process bigint) RETURNS text LANGUAGE sql AS $$
    SELECT CASE WHEN status <> 'running' OR process = 0 THEN status
        WHEN pg_try_advisory_xact_lock_shared(process) THEN 'interrupted' ELSE status END
$$;

CREATE FUNCTION depute_store(messages text[]) RETURNS bytea LANGUAGE plpgsql AS $$
DECLARE
    message text;
    digest bytea;
    last bytea;
    parent bytea;
BEGIN
    IF cardinality(messages) = 0 THEN RETURN NULL; END IF;
    -- Keeps a deletion from taking rows that we are about to share.
    PERFORM pg_advisory_xact_lock_shared(1147498612, 1);
    INSERT INTO depute_texts SELECT sha256(convert_to(json, 'UTF8')), json FROM unnest(messages) json
        ORDER BY 1 ON CONFLICT DO NOTHING;
    FOREACH message IN ARRAY messages LOOP
        digest := sha256(convert_to(message, 'UTF8'));
        parent := last;
        last := sha256(coalesce(parent, '') || digest);
        INSERT INTO depute_messages VALUES (last, parent, digest) ON CONFLICT DO NOTHING;
    END LOOP;
    RETURN last;
END $$;

CREATE FUNCTION depute_conversation(last bytea) RETURNS text[] LANGUAGE sql STABLE AS $$
    WITH RECURSIVE line AS (
        SELECT parent, text, 0 AS depth FROM depute_messages WHERE id = last
        UNION ALL
        SELECT m.parent, m.text, depth + 1 FROM line JOIN depute_messages m ON m.id = line.parent
    )
    SELECT ARRAY(SELECT json FROM line JOIN depute_texts t ON t.id = line.text ORDER BY depth DESC)
$$;

-- Each change is one statement, so that a client which freezes holds no lock.
-- It returns no row if the entries are stored, and otherwise the log's length and whether it is held.
CREATE FUNCTION depute_append(
    _format integer, _id text, _status text, _agent text, _session text, _search text, _info text,
    _process bigint, _writer bigint, _claim bigint, _place bigint,
    _times bigint[], _records text[], _earlier text[], _input text[]
) RETURNS TABLE (stored bigint, is_held boolean) LANGUAGE plpgsql AS $$
DECLARE
    head depute_runs;
BEGIN
    IF (SELECT version FROM depute_format) <> _format THEN
        RAISE 'it has a newer format; upgrade Depute';
    END IF;
    SELECT * INTO head FROM depute_runs WHERE id = _id FOR UPDATE;
    -- A client whose connection broke sends its change again.
    IF head.length > _place AND _writer <> 0 AND EXISTS (
        SELECT FROM depute_entries WHERE run = head.number AND place = _place AND writer = _writer
    ) THEN RETURN; END IF;
    stored := coalesce(head.length, 0);
    is_held := CASE
        WHEN head.number IS NULL THEN false
        WHEN _claim <> 0 THEN (head.status, head.process, head.claim) <> ('running', 0, _claim)
        WHEN head.process = 0 THEN head.status = 'running'
        WHEN head.writer = _writer THEN false
        ELSE depute_status(head.status, head.process) = 'running' END;
    IF is_held OR stored <> _place THEN RETURN NEXT; RETURN; END IF;
    IF head.number IS NULL THEN
        INSERT INTO depute_runs (id, status, agent, session, search, info, length, process, writer, earlier, input)
        VALUES (_id, _status, _agent, _session, _search, _info, cardinality(_records), _process, _writer,
            depute_store(_earlier), depute_store(_input))
        RETURNING number INTO head.number;
    ELSE
        UPDATE depute_runs SET status = _status, info = _info, length = _place + cardinality(_records),
            process = _process, writer = _writer WHERE number = head.number;
    END IF;
    INSERT INTO depute_entries SELECT head.number, _place + step - 1, at, _writer, record
        FROM unnest(_times, _records) WITH ORDINALITY AS given (at, record, step);
END $$;

-- It returns how many it deleted, or a running run and deletes none.
CREATE FUNCTION depute_delete(ids text[], OUT deleted bigint, OUT running text) LANGUAGE plpgsql AS $$
DECLARE
    head depute_runs;
    last bytea;
    digest bytea;
BEGIN
    deleted := 0;
    PERFORM pg_advisory_xact_lock(1147498612, 1);
    PERFORM FROM depute_runs WHERE id = ANY (ids) ORDER BY number FOR UPDATE;
    SELECT id INTO running FROM depute_runs WHERE id = ANY (ids) AND depute_status(status, process) = 'running';
    IF running IS NOT NULL THEN RETURN; END IF;
    FOR head IN DELETE FROM depute_runs WHERE id = ANY (ids) RETURNING * LOOP
        deleted := deleted + 1;
        DELETE FROM depute_entries WHERE run = head.number;
        FOREACH last IN ARRAY ARRAY[head.earlier, head.input] LOOP
            WHILE last IS NOT NULL LOOP
                DELETE FROM depute_messages WHERE id = last
                    AND NOT EXISTS (SELECT FROM depute_messages WHERE parent = last)
                    AND NOT EXISTS (SELECT FROM depute_runs WHERE earlier = last)
                    AND NOT EXISTS (SELECT FROM depute_runs WHERE input = last)
                    RETURNING parent, text INTO last, digest;
                DELETE FROM depute_texts WHERE id = digest
                    AND NOT EXISTS (SELECT FROM depute_messages WHERE text = digest);
            END LOOP;
        END LOOP;
    END LOOP;
END $$;
