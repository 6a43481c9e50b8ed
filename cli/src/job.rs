//! Finding the job that a command names: a file or a preset, with its overrides.

use std::{
    io,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use kshot_data::sources::own;
use kshot_proto::{
    document::nearest,
    spec::{Draft, Spec},
    v1::{Failure, JobSpec},
};

/// Each preset's name and text.
const PRESETS: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/presets.rs"));

/// A sweep reads its job once for each trial.
static PIPED: LazyLock<io::Result<String>> = LazyLock::new(|| io::read_to_string(io::stdin()));

#[derive(clap::Args)]
pub struct JobArguments {
    /// A TOML or JSON file, the name of a preset, or - for JSON on standard input
    job: PathBuf,
    /// Override a key, as in --set train.updates=500
    #[arg(long = "set", value_name = "KEY=VALUE")]
    overrides: Vec<String>,
}

impl JobArguments {
    pub fn resolve(&self) -> Result<Spec, Failure> {
        resolve(self.read()?, false)
    }

    /// With no default filled in but its name.
    pub fn read(&self) -> Result<JobSpec, Failure> {
        self.read_with(&[])
    }

    /// With `more` assignments after its own.
    pub fn read_with(&self, more: &[String]) -> Result<JobSpec, Failure> {
        let here = current_folder()?;
        let piped = self.job.as_os_str() == "-";
        let mut draft = if piped {
            let text = PIPED.as_ref().map_err(|error| Failure::bad_input(format!("cannot read the job: {error}")))?;
            Draft::from_text(text.trim_start_matches('\u{feff}'), &here.join("stdin.json"))?
        } else if self.job.exists() && !self.job.is_dir() {
            Draft::from_file(&self.job)?
        } else {
            // A folder of a preset's name is most likely that preset's output.
            Draft::from_text(preset(&self.job.to_string_lossy())?, &here.join("preset.toml"))?
        };
        for assignment in self.overrides.iter().chain(more) {
            draft.set(assignment, &here)?;
        }
        let mut message = draft.into_message();
        // Each of several domains has the form of the first.
        let first = message.adapt.as_ref().and_then(|adapt| adapt.domains.first().cloned());
        for (_, data) in message.sets() {
            let own = data.domain.clone();
            data.domain = own.clone().or(first.clone());
            own::identify(data);
            data.domain = own;
        }
        message.name = message.name.or_else(|| stem(&self.job).filter(|_| !piped));
        Ok(message)
    }
}

/// A job for GPUs has defaults of its own.
pub fn resolve(mut message: JobSpec, on_gpus: bool) -> Result<Spec, Failure> {
    if on_gpus {
        message.resources.get_or_insert_default().gpu.get_or_insert(true);
    }
    Ok(Spec::resolve(message)?)
}

pub fn current_folder() -> Result<PathBuf, Failure> {
    std::env::current_dir().map_err(|error| Failure::internal(format!("cannot find the current folder: {error}")))
}

fn stem(path: &Path) -> Option<String> {
    path.file_stem().map(|stem| stem.to_string_lossy().into_owned())
}

pub fn preset(name: &str) -> Result<&'static str, Failure> {
    PRESETS.iter().find(|preset| preset.0 == name).map(|preset| preset.1).ok_or_else(|| {
        let hint = match nearest(name, PRESETS.iter().map(|preset| preset.0)) {
            Some(known) => format!("did you mean `{known}`?"),
            None => "`kshot presets` lists the presets".to_owned(),
        };
        Failure::bad_input(format!("there is no job file or preset called {name:?}; {hint}"))
    })
}

/// Each name beside its file's first line.
pub fn list_presets() -> String {
    let width = PRESETS.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    let summary = |text: &'static str| text.lines().next().unwrap_or_default().trim_start_matches("# ");
    PRESETS.iter().map(|(name, text)| format!("{name:width$}  {}\n", summary(text))).collect()
}
