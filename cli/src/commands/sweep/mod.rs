//! `kshot sweep`: many settings of one job, side by side, with the worse half stopped twice along the way.
//!
//! Each decision rests on validations at fixed updates, so it does not depend on which trial got there first. And each
//! trial is submitted under a key, so the same command carries on.

mod space;

use std::path::PathBuf;

use kshot_coordinator::{Coordinator, Settings};
use kshot_proto::{
    ObjectId,
    access::Link,
    document::to_json,
    spec::{Kind, Spec},
    v1::{watch_job_response::Item, *},
};
use serde_json::{Value, json};

use super::loopback::Loopback;
use crate::{
    client::{Client, Remote},
    job::{JobArguments, resolve},
    text::{columns, table},
    workers::{WorkerArguments, Workers, find_program},
};
use space::Axis;

const MOST_TRIALS: usize = 500;
/// The shares of its training after which a setting may be stopped.
const RUNGS: [f64; 2] = [0.25, 0.5];

#[derive(clap::Args)]
pub struct Sweep {
    #[command(flatten)]
    job: JobArguments,
    /// A key and its values: A,B,C, or with --random also LOW..HIGH
    #[arg(long, required = true, value_parser = Axis::parse, value_name = "KEY=VALUES")]
    vary: Vec<Axis>,
    /// Draw this many settings, in place of trying every combination
    #[arg(long, value_name = "N")]
    random: Option<std::num::NonZeroUsize>,
    /// Run each setting with each of these seeds, and judge it by their mean [default: the job's]
    #[arg(long, value_delimiter = ',', value_name = "N,...")]
    seeds: Vec<u64>,
    /// Train every setting to its end
    #[arg(long)]
    keep_all: bool,
    /// Run on this machine, in this folder, and not on a coordinator
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    workers: WorkerArguments,
    #[command(flatten)]
    loopback: Loopback,
    #[command(flatten)]
    remote: Remote,
}

struct Setting {
    assignments: Vec<String>,
    trials: Vec<Trial>,
    /// The mean of its trials' best validations, as far as it has been judged. The higher the better.
    merit: f64,
    /// Why it is out of the running.
    fate: Option<String>,
}

struct Trial {
    spec: Spec,
    job: Job,
    cursor: u64,
    best: Option<f64>,
    /// That of the latest validation read.
    update: u64,
}

impl Sweep {
    pub async fn execute(self) -> Result<String, Failure> {
        let Some(out) = &self.out else { return self.search(&self.remote.client()?, false).await };
        let (program, interrupted) = (find_program()?, super::interruption()?);
        self.plan(false)?;
        let coordinator = Coordinator::open(out, Settings::default())?;
        coordinator.recover()?;
        let (address, token, _link) = self.loopback.serve(&coordinator).await?;
        let mut workers = Workers::start(&program, &self.workers, (address, &token), out);
        let client = Client::new(Link::new(&address.to_string(), &token, None)?, self.remote.json);
        let outcome = tokio::select! {
            outcome = async { self.search(&client, self.workers.finds_gpus(&coordinator).await).await } => outcome,
            failure = workers.failure() => Err(failure),
            () = interrupted => Err(Failure::internal("interrupted; the same command carries on from here")),
        };
        coordinator.close().await;
        outcome
    }

    /// Every trial is checked before any starts.
    fn plan(&self, on_gpus: bool) -> Result<Vec<Setting>, Failure> {
        let seeds = if self.seeds.is_empty() { vec![None] } else { self.seeds.iter().copied().map(Some).collect() };
        let setting = |assignments: Vec<String>| {
            let message = self.job.read_with(&assignments)?;
            let trial = |seed: &Option<u64>| {
                let spec = resolve(JobSpec { seed: seed.or(message.seed), ..message.clone() }, on_gpus)?;
                if !matches!(spec.kind(), Kind::FewShot(own) if own.taeml().is_none()) {
                    return Err(Failure::bad_input(
                        "a sweep chooses on validation classes, which only meta-training has, and TAEML trains on",
                    ));
                }
                Ok(Trial { spec, job: Job::default(), cursor: 0, best: None, update: 0 })
            };
            Ok(Setting {
                trials: seeds.iter().map(trial).collect::<Result<_, _>>()?,
                assignments,
                merit: f64::NEG_INFINITY,
                fate: None,
            })
        };
        space::settings(&self.vary, self.random.map(Into::into), MOST_TRIALS / seeds.len())?
            .into_iter()
            .map(setting)
            .collect()
    }

    async fn search(&self, client: &Client, on_gpus: bool) -> Result<String, Failure> {
        let mut settings = self.plan(on_gpus)?;
        kshot_monitor::remark(format!("trying {} settings", settings.len()));
        for trial in settings.iter_mut().flat_map(|setting| &mut setting.trials) {
            let (spec, key) = (
                Some(trial.spec.message().clone()),
                format!("sweep {}", ObjectId::of(trial.spec.to_toml().as_bytes())),
            );
            trial.job =
                client.answer(client.jobs().submit_job(SubmitJobRequest { spec, key }).await)?.job.unwrap_or_default();
            if trial.job.data.as_ref().and_then(|data| data.classes).is_some_and(|classes| classes.val == 0) {
                client.answer(client.jobs().cancel_job(CancelJobRequest { id: trial.job.id }).await)?;
                return Err(Failure::bad_input("a sweep chooses on validation classes, and `data.split` leaves none"));
            }
        }
        for share in RUNGS.into_iter().filter(|_| !self.keep_all).map(Some).chain([None]) {
            for setting in settings.iter_mut().filter(|setting| setting.fate.is_none()) {
                setting.judge(client, share).await?;
            }
            settings.sort_by(|a, b| {
                a.fate.is_some().cmp(&b.fate.is_some()).then(if a.fate.is_none() {
                    b.merit.total_cmp(&a.merit)
                } else {
                    std::cmp::Ordering::Equal
                })
            });
            let running = settings.iter().filter(|setting| setting.fate.is_none()).count();
            let Some(share) = share else { break };
            for loser in &mut settings[running.div_ceil(2)..running] {
                kshot_monitor::remark(format!("stopping {}", loser.assignments.join(" ")));
                loser.stop(client, format!("stopped at {:.0}%", 100.0 * share)).await?;
            }
        }
        report(&settings, client.json)
    }
}

impl Setting {
    /// By its validations up to that `share` of its training, or by all.
    async fn judge(&mut self, client: &Client, share: Option<f64>) -> Result<(), Failure> {
        let mut sum = 0.0;
        for index in 0..self.trials.len() {
            let trial = &mut self.trials[index];
            trial.follow(client, share).await?;
            match (trial.job.failure.clone(), trial.best) {
                (None, Some(best)) => sum += best,
                (None, None) => return self.stop(client, "had no validation to be judged by".to_owned()).await,
                (Some(failure), _) => return self.stop(client, format!("failed: {failure}")).await,
            }
        }
        self.merit = sum / self.trials.len() as f64;
        Ok(())
    }

    async fn stop(&mut self, client: &Client, fate: String) -> Result<(), Failure> {
        self.fate = Some(fate);
        for trial in &self.trials {
            client.answer(client.jobs().cancel_job(CancelJobRequest { id: trial.job.id }).await)?;
        }
        Ok(())
    }
}

fn merit(score: &Score) -> f64 {
    score.squared_error.map_or(score.accuracy(), |error| -error)
}

impl Trial {
    async fn follow(&mut self, client: &Client, share: Option<f64>) -> Result<(), Failure> {
        let updates = self.spec.message().train.unwrap_or_default().updates();
        let (id, goal) = (self.job.id, share.map_or(u64::MAX, |share| (share * updates as f64).ceil().max(1.0) as u64));
        // How it ends is known only once its events have been read, or a rerun would judge it by hindsight.
        self.job.failure = None;
        while self.update < goal {
            let mut events =
                client.answer(client.jobs().watch_job(WatchJobRequest { id, after: self.cursor }).await)?;
            while self.update < goal
                && let Some(message) = events.message().await.map_err(|status| client.failure(&status))?
            {
                self.cursor = self.cursor.max(message.cursor);
                match message.item {
                    Some(Item::Event(Event { kind: Some(event::Kind::Validated(score)), .. })) => {
                        (self.update, self.best) =
                            (score.update, Some(self.best.map_or(merit(&score), |best| best.max(merit(&score)))));
                    }
                    // An earlier sweep in the same place has stopped it, and this one has not.
                    Some(Item::Ended(job)) if job.state() == JobState::Cancelled => {
                        client.answer(client.jobs().resume_job(ResumeJobRequest { id }).await)?;
                    }
                    Some(Item::Ended(job)) => {
                        self.job = job;
                        return Ok(());
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }
}

/// Only the chosen setting's test is shown, so that nothing can be chosen by it.
fn report(settings: &[Setting], as_json: bool) -> Result<String, Failure> {
    let chosen = &settings[0];
    if let Some(fate) = &chosen.fate {
        return Err(Failure::internal(format!("no setting has finished; {} {fate}", chosen.assignments.join(" "))));
    }
    let validation = |setting: &Setting| Some(setting.merit.abs()).filter(|merit| merit.is_finite());
    let test = |trial: &Trial| trial.job.result.as_ref().and_then(|result| result.test).unwrap_or_default();
    if as_json {
        let setting = |setting: &Setting| {
            let jobs = Value::from_iter(setting.trials.iter().map(|trial| trial.job.id));
            json!({"set": setting.assignments, "validation": validation(setting), "fate": setting.fate, "jobs": jobs})
        };
        let run = |trial: &Trial| json!({"output": trial.job.output, "test": to_json(&test(trial))});
        let (settings, runs) =
            (Value::from_iter(settings.iter().map(setting)), Value::from_iter(chosen.trials.iter().map(run)));
        return Ok(format!("{:#}\n", json!({"settings": settings, "chosen": runs})));
    }
    let show = |value: f64| {
        if test(&chosen.trials[0]).accuracy.is_some() {
            format!("{:.2}%", 100.0 * value)
        } else {
            format!("{value:.3}")
        }
    };
    let row = |setting: &Setting| {
        [
            setting.assignments.join(" "),
            validation(setting).map(show).unwrap_or_default(),
            setting.fate.clone().unwrap_or_default(),
        ]
    };
    let rows =
        Vec::from_iter([["setting", "validation", ""].map(str::to_owned)].into_iter().chain(settings.iter().map(row)));
    let runs = chosen.trials.iter().map(|trial| ("test", format!("{} by {}", test(trial), trial.job.output)));
    Ok(format!("{}\n{}", table(&rows), columns([("chosen", chosen.assignments.join(" "))].into_iter().chain(runs))))
}
