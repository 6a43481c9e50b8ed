//! `kshot`: every command that users type. It links no libtorch.

mod client;
mod commands;
mod files;
mod job;
mod progress;
mod report;
mod sheet;
mod text;
mod transfer;
mod workers;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::{CommandFactory, Parser, Subcommand};
use kshot_monitor::Logs;
use kshot_proto::{json_schema, v1::Failure};

use crate::commands::{compare, data, evaluate, inspect, local, predict, remote, serve, sweep, tokens};

/// Meta-trains few-shot learners, on one machine or many.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    logs: Logs,
}

#[derive(Subcommand)]
enum Command {
    /// Run a job on this machine, or carry on with it
    Run(local::Run),
    /// Check a job and its data without training
    Check(local::Check),
    /// Summarise a data set, and list its small classes, broken files and copies
    Data(data::Inspect),
    /// Classify new files from a few labelled ones
    Predict(predict::Predict),
    /// Score a model on any data, ways and shots
    Evaluate(evaluate::Evaluate),
    /// Score several runs on the same episodes
    Compare(compare::Compare),
    /// Draw what a model has learned, as one HTML page
    Inspect(inspect::Inspect),
    /// Try many settings of a job, and choose one on the validation classes
    Sweep(sweep::Sweep),
    /// Turn a folder of images into feature vectors with a trained model
    Embed(local::Embed),
    /// List the built-in jobs, or print one
    Presets { name: Option<String> },
    /// Keep jobs and hand their work to workers
    Coordinator(serve::Serve),
    /// Give a job to a coordinator
    Submit(remote::Submit),
    /// List a coordinator's jobs, or show one
    Jobs(remote::Jobs),
    /// Follow a job until it ends
    Watch(remote::OneJob),
    /// Stop a job
    Cancel(remote::OneJob),
    /// Checkpoint a job and free its workers
    Pause(remote::OneJob),
    /// Carry on with a job that is paused, cancelled or has failed
    Resume(remote::OneJob),
    /// Copy a finished job's outputs to this machine
    Fetch(remote::Fetch),
    /// List a coordinator's workers
    Workers(client::Remote),
    /// Create, list and revoke a coordinator's tokens
    #[command(subcommand)]
    Token(tokens::Action),
    /// Make the certificate with which a coordinator can listen beyond loopback
    Certificate(serve::Certificate),
    /// Print the JSON Schema of job files, for an editor
    Schema,
    /// Print the script with which a shell completes these commands
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    let Arguments { command, logs } = Arguments::parse();
    let daemon = matches!(command, Command::Coordinator(_));
    logs.start(if daemon { "info" } else { "warn,kshot_data=info" }, daemon);
    let outcome = tokio::runtime::Runtime::new().map_err(Failure::internal).and_then(|runtime| {
        let outcome = runtime.block_on(execute(command));
        // An interrupted command may still be decoding images, and nobody wants them.
        runtime.shutdown_background();
        outcome
    });
    match outcome.and_then(|text| print(&text)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            kshot_monitor::fatal(&failure);
            ExitCode::from(if failure.bad_input { 2 } else { 1 })
        }
    }
}

/// Gives the command's result, which is all that goes to standard output.
async fn execute(command: Command) -> Result<String, Failure> {
    match command {
        Command::Run(run) => run.execute().await,
        Command::Check(check) => check.execute().await,
        Command::Data(data) => tokio::task::block_in_place(|| data.execute()),
        Command::Predict(predict) => predict.execute().await,
        Command::Evaluate(evaluate) => evaluate.execute().await,
        Command::Compare(compare) => compare.execute().await,
        Command::Inspect(inspect) => inspect.execute().await,
        Command::Sweep(sweep) => sweep.execute().await,
        Command::Embed(embed) => embed.execute().await,
        Command::Presets { name } => {
            name.map_or_else(|| Ok(job::list_presets()), |name| job::preset(&name).map(str::to_owned))
        }
        Command::Coordinator(serve) => serve.execute().await,
        Command::Submit(submit) => submit.execute().await,
        Command::Jobs(jobs) => jobs.execute().await,
        Command::Watch(watch) => watch.watch().await,
        Command::Cancel(job) => job.cancel().await,
        Command::Pause(job) => job.pause().await,
        Command::Resume(job) => job.resume().await,
        Command::Fetch(fetch) => fetch.execute().await,
        Command::Workers(remote) => remote::workers(&remote).await,
        Command::Token(action) => action.execute().await,
        Command::Certificate(certificate) => certificate.execute(),
        Command::Schema => Ok(format!("{:#}\n", json_schema::of_job_files())),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "kshot", &mut script);
            String::from_utf8(script).map_err(Failure::internal)
        }
    }
}

fn print(text: &str) -> Result<(), Failure> {
    match io::stdout().write_all(text.as_bytes()) {
        // A reader such as `head` has had all it wants.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::internal(format!("cannot print the result: {error}")))
        }
        _ => Ok(()),
    }
}
