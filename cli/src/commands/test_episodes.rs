//! The options that say which episodes `evaluate` and `compare` score.

use std::path::{Path, PathBuf};

use kshot_data::{EpisodeShape, Split, Spool};
use kshot_jobs::{
    JOB_FILE,
    inference::{TestSet, Trials, export_episodes, import_episodes},
};
use kshot_proto::{
    spec::Draft,
    v1::{Data, Failure, JobSpec},
};

use crate::files;

#[derive(Clone, clap::Args)]
pub struct TestEpisodes {
    /// Test on this data: on its test classes if it has a split, and else on all [default: the run's own test classes]
    #[arg(long, value_name = "PATH")]
    data: Option<String>,
    /// Set a key of `data`, as in --set data.source=omniglot
    #[arg(long = "set", value_name = "KEY=VALUE")]
    overrides: Vec<String>,
    /// Classes in an episode. Every one is tried with every number of shots [default: the run's, or 5]
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(u32).range(2..=1000), value_name = "N,...")]
    ways: Vec<u32>,
    /// [default: the run's, or 1]
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..=1000), value_name = "N,...")]
    shots: Vec<u32>,
    /// For each class [default: the run's, or 15]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=1000), value_name = "N")]
    queries: Option<u32>,
    /// [default: the run's, or 1000]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..), value_name = "N")]
    episodes: Option<u32>,
    /// Seeds the episodes [default: the run's, or 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Use the validation classes, as whatever is still being chosen should
    #[arg(long)]
    validation: bool,
    /// Take the episodes from a file that --export wrote, or from Lake's all_runs.zip
    #[arg(long, value_name = "FILE", conflicts_with_all = ["ways", "shots", "queries", "episodes", "seed", "validation"])]
    import: Option<PathBuf>,
    /// Write the episodes to a file, as JSON Lines
    #[arg(long, value_name = "FILE")]
    export: Option<PathBuf>,
}

/// The job that left the folder `model`, if one did.
pub fn job_of(model: &str) -> Result<Option<JobSpec>, Failure> {
    let path = Path::new(model).join(JOB_FILE);
    Ok(path.exists().then(|| Draft::from_file(&path)).transpose()?.map(Draft::into_message))
}

impl TestEpisodes {
    /// What it leaves unsaid is as in `job`.
    pub fn open(&self, job: Option<JobSpec>, spool: &Spool) -> Result<(TestSet, Vec<Trials>), Failure> {
        let job = job.unwrap_or_default();
        let lakes = self.import.as_ref().filter(|path| path.extension().is_some_and(|end| end == "zip"));
        let path = self.data.clone().or(lakes.map(|path| path.to_string_lossy().into_owned()));
        let (own, table) = match (&path, job.test_data.clone().filter(|_| !self.validation), job.data.clone()) {
            (Some(_), ..) => (Data::default(), "test_data"),
            (None, Some(other), _) => (other, "test_data"),
            (None, None, Some(data)) => (data, "data"),
            (None, None, None) if self.overrides.is_empty() => {
                return Err(Failure::bad_input("this model comes with no data; give `--data`"));
            }
            (None, None, None) => (Data::default(), "test_data"),
        };
        let draft = Draft::from_message(&JobSpec { data: Some(own), ..JobSpec::default() });
        let set = TestSet::open(files::data(draft, path.as_deref(), &self.overrides)?, table, spool)?;
        let sets = match &self.import {
            Some(file) => import_episodes(file, &set.catalog)?,
            None => self.draw(&set, &job, path.is_none())?,
        };
        if let Some(file) = &self.export {
            files::write(file, export_episodes(sets.iter().flatten(), &set.catalog).as_bytes())?;
        }
        Ok((set, sets))
    }

    /// On the job's `own_data`, its episodes may also keep within a group, be unbalanced or have unlabelled images.
    fn draw(&self, set: &TestSet, job: &JobSpec, own_data: bool) -> Result<Vec<Trials>, Failure> {
        let theirs = job.episodes.unwrap_or_default();
        let or = |given: &[u32], default| if given.is_empty() { vec![default] } else { given.to_vec() };
        let (ways, shots) = (or(&self.ways, theirs.ways.unwrap_or(5)), or(&self.shots, theirs.shots.unwrap_or(1)));
        let series = (
            self.seed.unwrap_or(job.seed()),
            self.episodes.or(job.eval.and_then(|eval| eval.episodes)).unwrap_or(1000),
        );
        if theirs.unlabelled() > 0 && !own_data {
            tracing::warn!("these episodes have no unlabelled images, though the run's had");
        }
        let draw = |(ways, shots)| {
            let (queries, within_group) =
                (self.queries.or(theirs.queries).unwrap_or(15), own_data && theirs.within_group());
            let shape = EpisodeShape {
                ways,
                shots,
                queries,
                unlabelled: if own_data { theirs.unlabelled() } else { 0 },
                within_group,
                dirichlet: theirs.dirichlet.filter(|_| own_data),
            };
            set.draw(if self.validation { Split::Val } else { Split::Test }, shape, series)
        };
        ways.iter().flat_map(|&ways| shots.iter().map(move |&shots| (ways, shots))).map(draw).collect()
    }
}

/// The ways and the mean shots of a set of episodes.
pub fn shape(trials: &Trials) -> (usize, f64) {
    let first = &trials[0];
    (first.labels.len(), first.episode.support.len() as f64 / first.labels.len() as f64)
}

pub fn problem(trials: &Trials) -> String {
    let (ways, shots) = shape(trials);
    format!("{ways}-way {}-shot", (shots * 10.0).round() / 10.0)
}
