//! A job's events as files for other tools, which grow while it runs.
//!
//! They follow the database, so they hold each step once. After a restart or a failed write they are made anew.

mod table;
mod tensorboard;

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use kshot_proto::v1::{Event, event::Kind};

use crate::{Error, clock, scheduler::JobId, store::Store};

pub const METRICS_FILE: &str = "metrics.csv";
const EVENTS_AT_ONCE: usize = 4096;

pub struct Exports {
    job: JobId,
    folder: PathBuf,
    cursor: u64,
    /// The name of TensorBoard's file, once both files have been begun.
    begun: Option<String>,
}

/// What both files show of an event.
#[derive(Default)]
struct Point {
    step: u64,
    time: f64,
    phase: &'static str,
    /// In the order of [`MEASURES`].
    values: [Option<f64>; 6],
}

const MEASURES: [&str; 6] = ["loss", "accuracy", "ci95", "rate", "gradient_norm", "episodes_per_second"];

impl Point {
    fn of(event: &Event) -> Option<Self> {
        let (phase, values) = match event.kind.as_ref()? {
            Kind::Trained(own) => {
                let pace = (own.episodes > 0).then(|| f64::from(own.episodes) / own.seconds);
                let values = [Some(own.loss), own.accuracy, None, Some(own.rate), Some(own.gradient_norm), pace];
                (if own.pretraining { "pretrain" } else { "train" }, values)
            }
            Kind::Validated(own) => ("validation", [own.squared_error, own.accuracy, Some(own.ci95), None, None, None]),
            Kind::Skipped(_) => ("skipped", [None; 6]),
            Kind::Embedded(_) | Kind::Computed(_) => return None,
        };
        Some(Self { step: event.step, time: event.time, phase, values })
    }
}

impl Exports {
    pub fn new(job: JobId, folder: &Path) -> Self {
        Self { job, folder: folder.to_owned(), cursor: 0, begun: None }
    }

    /// Writes all that the `store` has and the files lack. A job with no metrics gets no files.
    pub fn catch_up(&mut self, store: &Store) -> Result<(), Error> {
        loop {
            let events = store.events(self.job, self.cursor, EVENTS_AT_ONCE)?;
            let Some(&(cursor, _)) = events.last() else { return Ok(()) };
            let points = Vec::from_iter(events.iter().filter_map(|(_, event)| Point::of(event)));
            if let Err(cause) = if points.is_empty() { Ok(()) } else { self.append(&points) } {
                (self.cursor, self.begun) = (0, None);
                return Err(Error::file(&self.folder)(cause));
            }
            self.cursor = cursor;
        }
    }

    fn append(&mut self, points: &[Point]) -> io::Result<()> {
        let name = self.begun.take().map_or_else(|| self.begin(), Ok)?;
        for (name, bytes) in [(METRICS_FILE, table::rows(points)), (&name, tensorboard::records(points))] {
            File::options().append(true).open(self.folder.join(name))?.write_all(&bytes)?;
        }
        self.begun = Some(name);
        Ok(())
    }

    fn begin(&self) -> io::Result<String> {
        fs::create_dir_all(&self.folder)?;
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?;
            if entry.file_name().to_str().is_some_and(tensorboard::is_own) {
                fs::remove_file(entry.path())?;
            }
        }
        // Under a new name, since a TensorBoard that is running never reads a file from its start again.
        let (name, header) = tensorboard::start(clock::now());
        fs::write(self.folder.join(METRICS_FILE), table::header())?;
        fs::write(self.folder.join(&name), header).map(|()| name)
    }
}
