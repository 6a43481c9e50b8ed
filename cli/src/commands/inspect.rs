//! `kshot inspect`: a page of pictures of what a model has learned.

use std::path::{Path, PathBuf};

use kshot_coordinator::{INSPECTION_FILE, inspection_page};
use kshot_jobs::inference::inspect::Inspection;
use kshot_proto::{
    spec::Draft,
    v1::{Failure, JobSpec},
};
use serde_json::Value;

use super::{scratch, test_episodes::job_of};
use crate::{files, text::columns, workers::WorkerArguments};

#[derive(clap::Args)]
pub struct Inspect {
    /// The output folder of a finished run, or a hub model's folder or name
    model: String,
    /// Show these layers [default: up to four, from the first to the last]
    #[arg(long = "layer", value_delimiter = ',', value_name = "NAME,...")]
    layers: Vec<String>,
    /// Take the images from this data [default: the run's own test classes]
    #[arg(long, value_name = "PATH")]
    data: Option<String>,
    /// Set a key of `data`, as in --set data.source=omniglot
    #[arg(long = "set", value_name = "KEY=VALUE")]
    overrides: Vec<String>,
    /// [default: inspect.html, in the run's folder or else in this one]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Print the figures of each section as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    workers: WorkerArguments,
}

impl Inspect {
    pub async fn execute(self) -> Result<String, Failure> {
        let (model, job) = (files::model(&self.model)?, job_of(&self.model)?);
        let own =
            job.as_ref().filter(|_| self.data.is_none()).and_then(|job| job.test_data.clone().or(job.data.clone()));
        let draft = Draft::from_message(&JobSpec { data: own, ..JobSpec::default() });
        let other = self.data.is_some() || !self.overrides.is_empty();
        let data = other.then(|| files::data(draft, self.data.as_deref(), &self.overrides)).transpose()?;
        let out = self
            .out
            .unwrap_or_else(|| Path::new(if job.is_some() { self.model.as_str() } else { "" }).join(INSPECTION_FILE));
        let name = job.as_ref().map_or(self.model.clone(), |job| job.name().to_owned());

        let inspection = Inspection { model, job, data, layers: self.layers };
        let sections = scratch::session(&self.workers, move |workers| inspection.sections(workers)).await?;
        files::write(&out, inspection_page(&name, &sections).as_bytes())?;
        Ok(match self.json {
            true => format!("{:#}\n", Value::from_iter(sections.into_iter().map(|own| (own.key, own.figures)))),
            false => columns(
                sections.into_iter().map(|own| (own.key, own.finding)).chain([("page", out.display().to_string())]),
            ),
        })
    }
}
