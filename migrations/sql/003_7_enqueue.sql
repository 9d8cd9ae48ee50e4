-- outbox.Enqueue for other languages and for triggers. It repeats the checks of message.Compose and
-- the format of an envelope, and a test in package outbox holds the two together.
--
-- Texts are checked as UTF-8 in hex, so neither the database's encoding nor its locale matters.
-- Some migration tools end a statement at a semicolon that ends a line, so the body has none there.
CREATE FUNCTION {schema}.enqueue(subject text, key text, payload text, scope text DEFAULT '', delay interval DEFAULT NULL,
    ordering_key text DEFAULT NULL, expires timestamptz DEFAULT NULL, headers jsonb DEFAULT NULL, max_payload integer DEFAULT 1048576)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$ DECLARE
    control CONSTANT text := '0.|1.|7f|c2[89].'
    ; space CONSTANT text := '0[9a-d]|20|c285|c2a0|e19a80|e2808[0-9a]|e280a[89f]|e2819f|e38080'
    ; layout CONSTANT text := 'd89c|e2808[ef]|e280a[89a-e]|e281a[6-9]'
    ; padded CONSTANT text := '^(' || space || ')|^(..)*(' || space || ')$'
    ; body bytea := convert_to(payload, 'UTF8')
    ; envelope bytea := decode('01', 'hex')
    ; size bigint := 384
    ; due timestamptz := clock_timestamp() + greatest(delay, '0')
    ; names text[] := '{}'
    ; contents text[] := '{}'
    ; problem text
    ; name text
    ; content text
    ; part bytea
    ; rest integer
; BEGIN
    SELECT format('%s %s', what, fault) INTO problem FROM (
        SELECT place, what, CASE
            WHEN given IS NULL THEN 'is NULL'
            WHEN bytes > most THEN format('is %s bytes long, and the limit is %s', bytes, most)
            WHEN hex ~ ('^(..)*(' || control || ')') THEN 'holds a control character'
            WHEN what = 'the key' AND hex ~ ('^(' || space || ')*$') THEN 'is empty or blank'
            WHEN what = 'the ordering key' AND hex ~ ('^(..)*(' || layout || ')') THEN 'holds a control character'
            WHEN what <> 'the subject' THEN NULL
            WHEN hex ~ ('^(..)*(' || space || ')') THEN 'holds white space'
            WHEN given ~ '(^|[.])($|[.])' THEN 'has an empty token'
            WHEN given ~ '^[$]' THEN 'starts with $, which the server keeps for its own API'
            WHEN given ~ '(^|[.])[*>]($|[.])' THEN 'holds a wildcard' END AS fault
        FROM (VALUES (1, 'the subject', subject, 1024), (2, 'the key', key, 255), (3, 'the scope', scope, 255),
                (4, 'the ordering key', coalesce(ordering_key, ''), 255)) AS texts(place, what, given, most),
            octet_length(convert_to(given, 'UTF8')) AS bytes, encode(convert_to(left(given, most), 'UTF8'), 'hex') AS hex) checked
    WHERE fault IS NOT NULL ORDER BY place LIMIT 1
    ; problem := coalesce(problem, CASE
        WHEN payload IS NULL THEN 'the payload is NULL'
        WHEN max_payload IS NULL THEN 'max_payload is NULL'
        WHEN NOT isfinite(due) THEN 'the delay has no end'
        WHEN expires < '0001-01-01 00:00Z' OR expires >= '10000-01-01 00:00Z' THEN 'expires is not within the years 1 to 9999'
        WHEN jsonb_typeof(headers) <> 'object' THEN 'headers is not a JSON object'
        WHEN octet_length(headers::text) > 1048576 THEN 'the headers are too large to publish, and the limit is 65535 bytes' END)

    ; IF problem IS NULL AND headers IS NOT NULL THEN
        SELECT array_agg(h.key), array_agg(h.value #>> '{}'), min(CASE
            WHEN h.key !~ '^[-!#$%&''*+.0-9A-Z^_`a-z|~]+$' THEN format('header name %s is not a token of printable ASCII', to_json(left(h.key, 40)))
            WHEN lower(h.key COLLATE "C") = 'semel-expires' THEN 'header Semel-Expires is set by the argument expires'
            WHEN lower(h.key COLLATE "C") ~ '^(nats-|semel-(?!reply-to$)|status$|idempotency-key$)' THEN format('header %s is reserved', left(h.key, 40))
            WHEN jsonb_typeof(h.value) <> 'string' THEN format('header %s is not a JSON string', left(h.key, 40))
            WHEN encode(convert_to(h.value #>> '{}', 'UTF8'), 'hex') ~ ('^(..)*(' || control || ')|' || padded)
                THEN format('header %s has a control character in its value, or white space around it', left(h.key, 40)) END)
        INTO names, contents, problem FROM jsonb_each(headers) h
    ; END IF

    ; IF problem IS NULL THEN
        FOR name, content IN
            SELECT * FROM (
                SELECT NULL, subject
                UNION ALL SELECT * FROM unnest(names, contents)
                UNION ALL SELECT header, CASE WHEN encode(convert_to(given, 'UTF8'), 'hex') ~ ('^22|' || padded)
                    THEN '"' || replace(replace(given, chr(92), chr(92) || chr(92)), '"', chr(92) || '"') || '"' ELSE given END
                FROM (VALUES ('Idempotency-Key', key), ('Semel-Scope', scope)) AS identity(header, given) WHERE given <> ''
                UNION ALL SELECT 'Semel-Expires', rtrim(rtrim(to_char(expires AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US'), '0'), '.') || 'Z'
                WHERE expires IS NOT NULL) AS fields(header, given)
            ORDER BY header COLLATE "C" NULLS FIRST
        LOOP
            size := size + coalesce(octet_length(convert_to(name || content, 'UTF8')) + 4, 0)
            ; CONTINUE WHEN size > 65535
            ; FOREACH part IN ARRAY array_remove(ARRAY[convert_to(name, 'UTF8'), convert_to(content, 'UTF8')], NULL) LOOP
                rest := octet_length(part)
                ; LOOP
                    envelope := envelope || set_byte(decode('00', 'hex'), 0, rest % 128 + CASE WHEN rest > 127 THEN 128 ELSE 0 END)
                    ; rest := rest / 128
                    ; EXIT WHEN rest = 0
                ; END LOOP
                ; envelope := envelope || part
            ; END LOOP
        ; END LOOP
        ; problem := CASE
            WHEN size > 65535 THEN format('the headers are too large to publish: %s bytes, and the limit is 65535', size)
            WHEN size + octet_length(body) > max_payload THEN format(
                'the message is too large to publish: %s bytes with its headers, and the limit is %s', size + octet_length(body), max_payload) END
    ; END IF
    ; IF problem IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = format('semel: enqueue the message with key %s: %s', coalesce(to_json(left(key, 60)), 'null'), problem)
    ; END IF

    -- A relay must not publish what a crash of Postgres could still take back.
    ; PERFORM set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), true)
    -- The id starts with the time, which keeps new rows together in the index.
    ; INSERT INTO {schema}.relay_outbox (id, not_before, due_at, floor_created, floor_seq, floor_time,
        consumer, scope, key, hop, parent, subject, ordering_key, envelope, payload)
    VALUES ((lpad(to_hex((extract(epoch FROM clock_timestamp()) * 1000)::bigint), 12, '0') || left(encode(sha256(uuid_send(gen_random_uuid())), 'hex'), 20))::uuid,
        due, due, 0, 0, 0, 'sql', scope, key, '', '', subject, nullif(ordering_key, ''), envelope, body)
; END
$$;

-- It runs with its caller's rights. Where new functions are not public, workers may call it, and whoever may add to the outbox.
DO $$ DECLARE role text; BEGIN
    FOR role IN
        SELECT DISTINCT CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END FROM (
            SELECT grantee FROM pg_catalog.pg_class, aclexplode(relacl) WHERE oid = '{schema}.relay_outbox'::regclass AND privilege_type = 'INSERT'
            UNION SELECT grantee FROM pg_catalog.pg_proc, aclexplode(coalesce(proacl, acldefault('f', proowner)))
            WHERE oid = '{schema}.fail(text)'::regprocedure) callers
    LOOP EXECUTE format('GRANT EXECUTE ON FUNCTION {schema}.enqueue TO %s', role)
    ; END LOOP; END
$$;
