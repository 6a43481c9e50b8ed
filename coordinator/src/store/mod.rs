//! Jobs, their events, the hashes of tokens and a few settings, in SQLite.

mod history;

use std::path::Path;

use kshot_proto::v1::{Job, JobSpec, JobState, TimeSpent, Token};
use parking_lot::Mutex;
use prost::Message;
use rusqlite::{Connection, OptionalExtension, Row, params};
use tokio::sync::watch;

use crate::{Error, scheduler::JobId};

const FORMAT: u32 = 2;

// `record` is a `Job` message, for what has no column. Events are keyed by step, so a replay adds none twice.
const SCHEMA: &str = "
    CREATE TABLE jobs (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        state INTEGER NOT NULL,
        record BLOB NOT NULL,
        spec BLOB NOT NULL,
        user TEXT NOT NULL,
        key TEXT,
        UNIQUE (user, key)
    ) STRICT;
    CREATE TABLE progress (
        job INTEGER PRIMARY KEY REFERENCES jobs,
        done INTEGER NOT NULL,
        time BLOB NOT NULL
    ) STRICT;
    CREATE TABLE previews (job INTEGER PRIMARY KEY REFERENCES jobs, preview BLOB NOT NULL) STRICT;
    CREATE TABLE events (
        cursor INTEGER PRIMARY KEY,
        job INTEGER NOT NULL REFERENCES jobs,
        kind TEXT NOT NULL,
        step INTEGER NOT NULL,
        event BLOB NOT NULL,
        UNIQUE (job, kind, step)
    ) STRICT;
    CREATE INDEX events_of_job ON events (job, cursor);
    CREATE TABLE tokens (name TEXT PRIMARY KEY, role INTEGER NOT NULL, hash TEXT NOT NULL) STRICT;
    CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL) STRICT;
";

pub struct Store {
    /// For events, so that no watcher or dashboard holds up a job's writes. It closes first, which leaves the writer to
    /// fold the log into the database.
    reader: Mutex<Connection>,
    connection: Mutex<Connection>,
    changes: watch::Sender<()>,
}

impl Store {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let connection = Connection::open(path)?;
        connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")?;
        match connection.pragma_query_value(None, "user_version", |row| row.get(0))? {
            0 => connection.execute_batch(&format!("BEGIN; {SCHEMA} PRAGMA user_version = {FORMAT}; COMMIT;"))?,
            FORMAT => {}
            found => {
                return Err(Error::UnsupportedFormat { what: path.display().to_string(), found, supported: FORMAT });
            }
        }
        let reader = Mutex::new(Connection::open(path)?);
        Ok(Self { connection: Mutex::new(connection), reader, changes: watch::Sender::new(()) })
    }

    /// Wakes after each write.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Stores `job`, under a new id if its own is 0. Once this returns, a power cut cannot undo it.
    pub fn put(&self, job: &Job) -> Result<JobId, Error> {
        let record = Job { spec: None, time: None, ..job.clone() }.encode_to_vec();
        let spec = job.spec.as_ref().map(Message::encode_to_vec).unwrap_or_default();
        let id = self.durably(|transaction| {
            let id = transaction.query_row(
                "INSERT INTO jobs VALUES (nullif(?1, 0), ?2, ?3, ?4, ?5, nullif(?6, ''))
                 ON CONFLICT (id) DO UPDATE SET state = ?2, record = ?3, spec = ?4 RETURNING id",
                params![job.id as i64, job.state, record, spec, job.user, job.key],
                |row| row.get::<_, i64>(0),
            )?;
            let progress = params![id, job.done as i64, job.time.unwrap_or_default().encode_to_vec()];
            transaction.execute("REPLACE INTO progress VALUES (?1, ?2, ?3)", progress).map(|_| id)
        })?;
        self.changes.send_replace(());
        Ok(JobId(id as u64))
    }

    /// One transaction, which is on the disk when this returns.
    fn durably<T>(&self, write: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T, Error> {
        let mut connection = self.connection.lock();
        connection.pragma_update(None, "synchronous", "FULL")?;
        let written = connection
            .transaction()
            .and_then(|transaction| write(&transaction).and_then(|value| transaction.commit().map(|()| value)));
        connection.pragma_update(None, "synchronous", "NORMAL")?;
        Ok(written?)
    }

    /// The job that `user` submitted under `key`.
    pub fn find(&self, user: &str, key: &str) -> Result<Option<JobId>, Error> {
        let found =
            self.connection
                .lock()
                .query_row("SELECT id FROM jobs WHERE user = ?1 AND key = ?2", [user, key], |row| row.get::<_, i64>(0));
        Ok(found.optional()?.map(|id| JobId(id as u64)))
    }

    pub fn setting(&self, name: &str) -> Result<Option<String>, Error> {
        Ok(self
            .connection
            .lock()
            .query_row("SELECT value FROM settings WHERE name = ?1", [name], |row| row.get(0))
            .optional()?)
    }

    pub fn set(&self, name: &str, value: &str) -> Result<(), Error> {
        self.durably(|transaction| {
            transaction.execute("REPLACE INTO settings VALUES (?1, ?2)", [name, value]).map(drop)
        })
    }

    /// Each with the hash of its secret.
    pub fn tokens(&self) -> Result<Vec<(Token, String)>, Error> {
        let connection = self.connection.lock();
        let mut query = connection.prepare("SELECT name, role, hash FROM tokens")?;
        query.query_and_then([], |row| Ok((Token { name: row.get(0)?, role: row.get(1)? }, row.get(2)?)))?.collect()
    }

    pub fn put_token(&self, token: &Token, hash: &str) -> Result<(), Error> {
        self.durably(|transaction| {
            transaction
                .execute("REPLACE INTO tokens VALUES (?1, ?2, ?3)", params![token.name, token.role, hash])
                .map(drop)
        })
    }

    pub fn remove_token(&self, name: &str) -> Result<(), Error> {
        self.durably(|transaction| transaction.execute("DELETE FROM tokens WHERE name = ?1", [name]).map(drop))
    }

    pub fn get(&self, id: JobId) -> Result<Job, Error> {
        let connection = self.connection.lock();
        let mut query = connection
            .prepare_cached("SELECT id, done, record, time, spec FROM jobs JOIN progress ON job = id WHERE id = ?1")?;
        let found = query.query_row([id.0 as i64], |row| Ok((job_of(row), row.get::<_, Vec<u8>>(4)?))).optional()?;
        let (job, spec) = found.ok_or(Error::NoSuchJob(id.0))?;
        Ok(Job { spec: Some(JobSpec::decode(spec.as_slice())?), ..job? })
    }

    /// The newest `limit` jobs older than `before`, in any state unless one is given, and without their specs.
    pub fn list(&self, before: Option<JobId>, state: Option<JobState>, limit: u32) -> Result<Vec<Job>, Error> {
        let connection = self.connection.lock();
        let mut query = connection.prepare_cached(
            "SELECT id, done, record, time FROM jobs JOIN progress ON job = id
             WHERE id < ?1 AND state = coalesce(?3, state) ORDER BY id DESC LIMIT ?2",
        )?;
        let before = before.map_or(i64::MAX, |id| id.0 as i64);
        query.query_and_then(params![before, limit, state.map(i32::from)], job_of)?.collect()
    }
}

fn job_of(row: &Row) -> Result<Job, Error> {
    let record = Job::decode(row.get::<_, Vec<u8>>(2)?.as_slice())?;
    let time = Some(TimeSpent::decode(row.get::<_, Vec<u8>>(3)?.as_slice())?);
    Ok(Job { id: row.get::<_, i64>(0)? as u64, done: row.get::<_, i64>(1)? as u64, time, ..record })
}

#[cfg(test)]
mod tests {
    use kshot_proto::v1::{Event, Trained, event::Kind};

    use super::*;

    fn update(step: u64) -> Event {
        let trained = Trained { loss: step as f64, pretraining: step < 70, ..Trained::default() };
        Event { step, kind: Some(Kind::Trained(trained)), ..Event::default() }
    }

    #[test]
    fn a_database_of_another_format_is_refused() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("db");
        Connection::open(&path).unwrap().execute_batch("PRAGMA user_version = 3").unwrap();
        assert!(matches!(Store::open(&path), Err(Error::UnsupportedFormat { found: 3, supported: 2, .. })));
    }

    #[test]
    fn a_curve_has_means_of_one_stage_and_every_step_when_there_is_room() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(&folder.path().join("db")).unwrap();
        let job = store.put(&Job::default()).unwrap();
        store.record(job, (200, TimeSpent::default()), &Vec::from_iter((1..=200).map(update))).unwrap();
        let losses = |steps, points| {
            let loss = |event: Event| if let Some(Kind::Trained(own)) = event.kind { own.loss } else { f64::NAN };
            Vec::from_iter(store.curves(job, steps, points).unwrap().trained.into_iter().map(loss))
        };
        assert_eq!(losses(0..=200, 4), [16.5, 66.5, 143.5, 196.0]);
        assert_eq!(losses(68..=71, 4), [68.0, 69.0, 70.0, 71.0]);
    }
}
