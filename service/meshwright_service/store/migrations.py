"""The store's format. Entry N takes version N to N + 1: append to the list, and never edit a released one."""

MIGRATIONS = [
    """
    CREATE TABLE identity (id TEXT NOT NULL);
    INSERT INTO identity VALUES (lower(hex(randomblob(6))));

    CREATE TABLE jobs (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL UNIQUE,
        request_id TEXT UNIQUE,
        request_digest TEXT,
        directory TEXT NOT NULL,
        created_at REAL NOT NULL,
        queued_at REAL NOT NULL,
        state TEXT NOT NULL,
        reason TEXT NOT NULL,
        reason_code TEXT NOT NULL,
        traceback TEXT NOT NULL,
        attempt INTEGER NOT NULL,
        gangs INTEGER NOT NULL,
        gang TEXT,
        from_step INTEGER,
        force INTEGER NOT NULL,
        step INTEGER NOT NULL,
        cursor INTEGER NOT NULL DEFAULT 0,
        log_bytes INTEGER NOT NULL DEFAULT 0,
        dropped_lines INTEGER NOT NULL DEFAULT 0,
        notices INTEGER NOT NULL DEFAULT 0,
        outline TEXT NOT NULL,
        -- Last, since they are large and SQLite reads a row only as far as it must.
        requested TEXT NOT NULL,
        spec TEXT NOT NULL,
        plan TEXT,
        recovery TEXT NOT NULL
    );
    CREATE INDEX jobs_by_state ON jobs (state);
    CREATE INDEX jobs_by_directory ON jobs (directory);

    -- Apart from `jobs`, whose rows are read and written on every pass.
    CREATE TABLE code (job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, archive BLOB NOT NULL);
    CREATE TABLE results (job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, json TEXT NOT NULL);

    -- Each time that a node was the first cause of a fault.
    CREATE TABLE faults (time REAL NOT NULL, node TEXT NOT NULL);
    CREATE INDEX faults_by_time ON faults (time);

    -- Events, metrics and logs share one cursor a job.
    CREATE TABLE events (
        job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
        cursor INTEGER NOT NULL,
        time REAL NOT NULL,
        attempt INTEGER NOT NULL,
        kind TEXT NOT NULL,
        body TEXT NOT NULL,
        PRIMARY KEY (job, cursor)
    ) WITHOUT ROWID;
    CREATE INDEX notices ON events (job, cursor) WHERE kind = 'notice';

    -- SQLite stores NaN as NULL. In the first four measures NULL can mean nothing else; in eval_loss,
    -- `evaluated` tells. A row is hidden once a later attempt has started from before its step.
    CREATE TABLE metrics (
        job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
        cursor INTEGER NOT NULL,
        time REAL NOT NULL,
        attempt INTEGER NOT NULL,
        step INTEGER NOT NULL,
        loss REAL,
        learning_rate REAL,
        gradient_norm REAL,
        tokens_per_second REAL,
        mfu REAL,
        eval_loss REAL,
        evaluated INTEGER NOT NULL,
        task_metrics TEXT NOT NULL,
        hidden INTEGER NOT NULL DEFAULT 0,
        PRIMARY KEY (job, cursor)
    ) WITHOUT ROWID;
    CREATE UNIQUE INDEX metrics_by_step ON metrics (job, step) WHERE hidden = 0;
    CREATE INDEX evaluations_by_step ON metrics (job, step) WHERE hidden = 0 AND evaluated = 1;

    -- A line that is not `printed` is a notice or a failure.
    CREATE TABLE logs (
        job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
        cursor INTEGER NOT NULL,
        time REAL NOT NULL,
        attempt INTEGER NOT NULL,
        rank INTEGER NOT NULL,
        text TEXT NOT NULL,
        printed INTEGER NOT NULL,
        PRIMARY KEY (job, cursor)
    ) WITHOUT ROWID;
    CREATE INDEX first_output ON logs (job, cursor) WHERE printed AND rank <= 0;

    CREATE TABLE checkpoints (
        job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
        step INTEGER NOT NULL,
        path TEXT NOT NULL,
        bytes INTEGER NOT NULL,
        PRIMARY KEY (job, step)
    ) WITHOUT ROWID;
    """,
    """
    ALTER TABLE metrics ADD COLUMN step_seconds REAL;
    ALTER TABLE metrics ADD COLUMN memory_bytes INTEGER;
    CREATE INDEX events_by_kind ON events (job, kind, cursor);

    -- Of the rows of `metrics` that are not hidden.
    CREATE TABLE summaries (
        job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
        level INTEGER NOT NULL,
        last_step INTEGER NOT NULL,
        first_step INTEGER NOT NULL,
        series BLOB NOT NULL,
        PRIMARY KEY (job, level, last_step)
    ) WITHOUT ROWID;

    CREATE TABLE attempts (
        job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
        attempt INTEGER NOT NULL,
        hosts INTEGER NOT NULL,
        devices INTEGER NOT NULL,
        accelerator TEXT NOT NULL,
        mesh TEXT NOT NULL DEFAULT '{}',
        first_step INTEGER,
        last_step INTEGER,
        seconds REAL NOT NULL DEFAULT 0,
        PRIMARY KEY (job, attempt)
    ) WITHOUT ROWID;
    INSERT INTO attempts (job, attempt, hosts, devices, accelerator, first_step, last_step)
    SELECT
        number, attempt, json_extract(spec, '$.resources.hosts'),
        json_extract(spec, '$.resources.hosts') * json_extract(spec, '$.resources.devices_per_host'),
        json_extract(spec, '$.resources.accelerator'), step, step
    FROM jobs WHERE attempt > 0;

    -- Each rank's last heartbeat in each attempt.
    CREATE TABLE paces (
        job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
        attempt INTEGER NOT NULL,
        rank INTEGER NOT NULL,
        host TEXT NOT NULL,
        process INTEGER,
        step INTEGER NOT NULL,
        step_seconds REAL NOT NULL,
        host_seconds REAL NOT NULL,
        spent TEXT NOT NULL,
        PRIMARY KEY (job, attempt, rank)
    ) WITHOUT ROWID;

    CREATE TABLE placements (job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, body TEXT NOT NULL);
    """,
    """
    CREATE TABLE descriptions (job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, body TEXT NOT NULL);
    """,
    """
    ALTER TABLE jobs ADD COLUMN source TEXT NOT NULL DEFAULT '';
    UPDATE jobs SET source = ifnull(json_extract(spec, '$.checkpoint.start_from.path'), '');
    ALTER TABLE jobs ADD COLUMN resume TEXT;

    -- In parts, which are written before their job and deleted after it, each in a transaction of its own.
    CREATE TABLE archives (id TEXT NOT NULL, part INTEGER NOT NULL, bytes BLOB NOT NULL, UNIQUE (id, part));
    INSERT INTO archives SELECT id, 0, archive FROM code JOIN jobs ON number = job;
    DROP TABLE code;
    """,
    """
    -- What checks measured: the newest rate for each kind of node and link. It outlasts the check's job.
    CREATE TABLE links (kind TEXT PRIMARY KEY, body TEXT NOT NULL);
    """,
    """
    ALTER TABLE jobs ADD COLUMN held_out_since INTEGER NOT NULL DEFAULT 0;
    CREATE INDEX evaluations_by_loss ON metrics (job, eval_loss, step)
    WHERE hidden = 0 AND abs(eval_loss) < 1e308;

    -- The step of the best checkpoint when this one was saved.
    ALTER TABLE checkpoints ADD COLUMN best INTEGER;

    -- The answers to a job's sample prompts. They share the cursor of events, metrics and logs.
    CREATE TABLE samples (
        job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
        step INTEGER NOT NULL,
        cursor INTEGER NOT NULL,
        time REAL NOT NULL,
        attempt INTEGER NOT NULL,
        body TEXT NOT NULL,
        UNIQUE (job, step),
        UNIQUE (job, cursor)
    );
    """,
    """
    CREATE TABLE users (
        name TEXT PRIMARY KEY,
        role TEXT NOT NULL,
        quota INTEGER,
        max_priority INTEGER NOT NULL,
        secrets TEXT NOT NULL,
        token_digest TEXT UNIQUE
    );
    INSERT INTO users VALUES ('admin', 'admin', NULL, 1000, '[]', NULL);
    ALTER TABLE jobs ADD COLUMN owner TEXT NOT NULL DEFAULT 'admin';
    CREATE INDEX jobs_by_owner ON jobs (owner);

    CREATE TABLE actions (
        number INTEGER PRIMARY KEY,
        time REAL NOT NULL,
        user TEXT NOT NULL,
        act TEXT NOT NULL,
        subject TEXT NOT NULL,
        detail TEXT NOT NULL
    );
    CREATE INDEX actions_by_user ON actions (user);
    CREATE INDEX actions_by_subject ON actions (subject);

    -- Who first saved a checkpoint in a directory. It outlasts a job that is deleted without its checkpoints.
    CREATE TABLE directories (path TEXT PRIMARY KEY, owner TEXT NOT NULL) WITHOUT ROWID;
    INSERT INTO directories SELECT DISTINCT directory, 'admin' FROM jobs WHERE directory != '';

    CREATE TABLE sweeps (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL UNIQUE,
        request_id TEXT UNIQUE,
        request_digest TEXT,
        name TEXT NOT NULL,
        owner TEXT NOT NULL,
        created_at REAL NOT NULL,
        keys TEXT NOT NULL,
        size INTEGER NOT NULL,
        rungs INTEGER NOT NULL
    );
    ALTER TABLE jobs ADD COLUMN sweep TEXT NOT NULL DEFAULT '';
    ALTER TABLE jobs ADD COLUMN run TEXT;
    CREATE INDEX jobs_by_sweep ON jobs (sweep);

    -- One for each tracker and webhook of a job. It is open until the job has ended and all is delivered.
    CREATE TABLE deliveries (
        job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
        key TEXT NOT NULL,
        is_open INTEGER NOT NULL DEFAULT 1,
        cursor INTEGER NOT NULL,
        trouble TEXT NOT NULL DEFAULT '',
        progress TEXT NOT NULL DEFAULT '{}',
        PRIMARY KEY (job, key)
    ) WITHOUT ROWID;

    -- The last four columns are set when the attempt ends. `job` is an id, since the job may be deleted.
    CREATE TABLE holdings (
        job TEXT NOT NULL,
        attempt INTEGER NOT NULL,
        owner TEXT NOT NULL,
        tags TEXT NOT NULL,
        accelerator TEXT NOT NULL,
        chips INTEGER NOT NULL,
        has_steps INTEGER NOT NULL,
        began REAL NOT NULL,
        ended REAL,
        first_step INTEGER,
        kept_step INTEGER,
        step_seconds REAL,
        PRIMARY KEY (job, attempt)
    ) WITHOUT ROWID;
    CREATE INDEX holdings_by_end ON holdings (ended);
    CREATE TEMPORARY TABLE spans AS
    SELECT job, attempt, min(iif(is_holding, time, NULL)) AS began, min(iif(is_holding, NULL, time)) AS ended
    FROM (
        SELECT *, json_extract(body, '$.state') IN ('starting', 'running', 'stopping') AS is_holding
        FROM events WHERE kind = 'state'
    ) GROUP BY job, attempt;
    INSERT INTO holdings
    SELECT
        id, attempts.attempt, 'admin', '[]', accelerator, iif(accelerator = 'cpu', hosts, devices),
        directory != '', began, ended, first_step,
        iif(ended IS NULL, NULL, min(ifnull(last_step, 0), ifnull((
            SELECT min(first_step) FROM attempts AS later
            WHERE later.job = number AND later.attempt > attempts.attempt
        ), iif(state = 'succeeded', step, ifnull(json_extract(recovery, '$.saved_step'), 0))))),
        seconds / max(last_step - first_step, 1)
    FROM attempts JOIN spans USING (job, attempt) JOIN jobs ON number = job WHERE began IS NOT NULL;
    DROP TABLE spans;

    -- Chip-seconds that decay with time, as of that moment.
    CREATE TABLE recent_use (
        owner TEXT NOT NULL,
        on_cpu INTEGER NOT NULL,
        chip_seconds REAL NOT NULL,
        as_of REAL NOT NULL,
        PRIMARY KEY (owner, on_cpu)
    ) WITHOUT ROWID;
    """,
    """
    -- Answers with their rewards, of a job's newest logged steps. They share the cursor too.
    CREATE TABLE scored (
        job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
        step INTEGER NOT NULL,
        cursor INTEGER NOT NULL,
        time REAL NOT NULL,
        attempt INTEGER NOT NULL,
        body TEXT NOT NULL,
        UNIQUE (job, step),
        UNIQUE (job, cursor)
    );
    """,
]
