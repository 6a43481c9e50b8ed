//! What a job has done so far: its events, its curves and its latest episode.

use std::ops::RangeInclusive;

use kshot_proto::v1::{EpisodePreview, Event, GetCurvesResponse, TimeSpent, Trained, event::Kind};
use prost::Message;
use rusqlite::{OptionalExtension, Row, params};

use super::Store;
use crate::{Error, scheduler::JobId};

/// A point of a curve is the mean of this many updates at most, so a long job costs no more than a short one.
const UPDATES_A_POINT: i64 = 32;

impl Store {
    /// Does not wait for the disk: events that a power cut loses come again when the job replays.
    pub fn record(&self, job: JobId, (done, time): (u64, TimeSpent), events: &[Event]) -> Result<(), Error> {
        let mut connection = self.connection.lock();
        let transaction = connection.transaction()?;
        transaction.prepare_cached("UPDATE progress SET done = ?2, time = ?3 WHERE job = ?1")?.execute(params![
            job.0 as i64,
            done as i64,
            time.encode_to_vec()
        ])?;
        for event in events {
            let kind = match event.kind {
                Some(Kind::Trained(_)) => "trained",
                Some(Kind::Skipped(_)) => "skipped",
                Some(Kind::Validated(_)) => "validated",
                Some(Kind::Embedded(_)) => "embedded",
                Some(Kind::Computed(_)) => "computed",
                None => continue,
            };
            let mut insert =
                transaction.prepare_cached("INSERT OR IGNORE INTO events VALUES (NULL, ?1, ?2, ?3, ?4)")?;
            insert.execute(params![job.0 as i64, kind, event.step as i64, event.encode_to_vec()])?;
        }
        transaction.commit()?;
        self.changes.send_replace(());
        Ok(())
    }

    /// Puts the events so far on the disk. A checkpoint must not get there first, or nothing would replay them.
    pub fn sync(&self) -> Result<(), Error> {
        // A reader in the middle of a query would keep the latest of them out of this.
        let _no_reader = self.reader.lock();
        Ok(self.connection.lock().execute_batch("PRAGMA wal_checkpoint(PASSIVE)")?)
    }

    /// The first `limit` events of `job` past the cursor `after`, each with its own cursor.
    pub fn events(&self, job: JobId, after: u64, limit: usize) -> Result<Vec<(u64, Event)>, Error> {
        let reader = self.reader.lock();
        let mut query = reader.prepare_cached(
            "SELECT event, cursor FROM events WHERE job = ?1 AND cursor > ?2 ORDER BY cursor LIMIT ?3",
        )?;
        let event = |row: &Row| Ok((row.get::<_, i64>(1)? as u64, decode(row)?));
        query.query_and_then([job.0 as i64, after.try_into().unwrap_or(i64::MAX), limit as i64], event)?.collect()
    }

    /// The cursor of the latest event of any job.
    pub fn cursor(&self) -> Result<u64, Error> {
        let reader = self.reader.lock();
        Ok(reader.query_row("SELECT coalesce(max(cursor), 0) FROM events", [], |row| row.get::<_, i64>(0))? as u64)
    }

    /// Cuts `steps` into at most `points` spans, and gives an event of each kind for each span that has any.
    pub fn curves(&self, job: JobId, steps: RangeInclusive<u64>, points: u64) -> Result<GetCurvesResponse, Error> {
        // Spans that only ever double keep their places while a job grows.
        let (first, last) = steps.into_inner();
        let width = (last.saturating_sub(first) / points + 1).next_power_of_two();
        let mut curves = GetCurvesResponse::default();
        for start in (first..=last).step_by(width as usize) {
            let span = [start, last.min(start + width - 1)].map(|step| step as i64);
            curves.trained.extend(mean(&self.first_events(job, "trained", span, UPDATES_A_POINT)?));
            curves.validated.extend(self.first_events(job, "validated", span, 1)?);
        }
        Ok(curves)
    }

    fn first_events(&self, job: JobId, kind: &str, [from, to]: [i64; 2], most: i64) -> Result<Vec<Event>, Error> {
        let reader = self.reader.lock();
        let mut query = reader.prepare_cached(
            "SELECT event FROM events WHERE job = ?1 AND kind = ?2 AND step BETWEEN ?3 AND ?4 ORDER BY step",
        )?;
        query.query_and_then(params![job.0 as i64, kind, from, to], decode)?.take(most as usize).collect()
    }

    pub fn put_preview(&self, job: JobId, preview: &EpisodePreview) -> Result<(), Error> {
        let row = params![job.0 as i64, preview.encode_to_vec()];
        Ok(self.connection.lock().execute("REPLACE INTO previews VALUES (?1, ?2)", row).map(drop)?)
    }

    pub fn preview(&self, job: JobId) -> Result<Option<EpisodePreview>, Error> {
        let query = "SELECT preview FROM previews WHERE job = ?1";
        self.reader.lock().query_row(query, [job.0 as i64], |row| Ok(decode(row))).optional()?.transpose()
    }
}

/// The message in the first column.
fn decode<M: Message + Default>(row: &Row) -> Result<M, Error> {
    Ok(M::decode(row.get::<_, Vec<u8>>(0)?.as_slice())?)
}

/// Of those updates that are of the first one's stage.
fn mean(events: &[Event]) -> Option<Event> {
    let updates = events.iter().filter_map(|event| match event.kind {
        Some(Kind::Trained(trained)) => Some(trained),
        _ => None,
    });
    let first = updates.clone().next()?;
    let updates = Vec::from_iter(updates.take_while(|own| own.pretraining == first.pretraining));
    let mean = |of: fn(&Trained) -> f64| updates.iter().map(of).sum::<f64>() / updates.len() as f64;
    let trained = Trained {
        loss: mean(|own| own.loss),
        accuracy: first.accuracy.map(|_| mean(Trained::accuracy)),
        rate: mean(|own| own.rate),
        gradient_norm: mean(|own| own.gradient_norm),
        seconds: mean(|own| own.seconds),
        ..first
    };
    Some(Event { kind: Some(Kind::Trained(trained)), ..events[updates.len() / 2] })
}
