//! Results and jobs as text for people.

use std::time::Duration;

use indicatif::{HumanBytes, HumanDuration};
use kshot_coordinator::Rehearsal;
use kshot_proto::{
    document::{to_json, word},
    v1::*,
};

use crate::text::{columns, percent, table};

type Row = (&'static str, String);

/// What a command prints for a job that has ended.
pub fn outcome(job: &Job, json: bool) -> Result<String, Failure> {
    match (&job.result, &job.failure) {
        (Some(result), _) if json => Ok(format!("{:#}\n", to_json(result))),
        (Some(result), _) => {
            Ok(columns(result_rows(result).into_iter().chain([("output", job.output.clone())])) + &scores(result))
        }
        (None, Some(failure)) => Err(failure.clone()),
        (None, None) => Err(Failure::internal(format!("job {} was cancelled", job.id))),
    }
}

pub fn job(job: &Job) -> String {
    let mut rows =
        vec![("job", format!("{} {}", job.id, job.name)), ("state", state(job)), ("progress", progress(job))];
    rows.extend(job.failure.as_ref().map(|failure| ("failure", failure.to_string())));
    rows.extend(job.result.iter().flat_map(result_rows));
    rows.push(("output", job.output.clone()));
    columns(rows) + &job.result.as_ref().map(scores).unwrap_or_default()
}

pub fn jobs(jobs: &[Job]) -> String {
    let row = |job: &Job| {
        let test = job.result.as_ref().and_then(|result| result.test).map(|test| test.to_string());
        [job.id.to_string(), job.name.clone(), job.user.clone(), progress(job), test.unwrap_or_default(), state(job)]
    };
    let header = ["ID", "NAME", "USER", "PROGRESS", "TEST", "STATE"].map(str::to_owned);
    table(&std::iter::once(header).chain(jobs.iter().map(row)).collect::<Vec<_>>())
}

pub fn workers(workers: &[Worker]) -> String {
    let row = |worker: &Worker| {
        let jobs = Vec::from_iter(worker.jobs.iter().map(u64::to_string)).join(",");
        let memory = format!("{:.1} GiB", worker.memory_bytes as f64 / f64::from(1 << 30));
        [
            worker.name.clone(),
            word(worker, "state"),
            worker.threads.to_string(),
            memory,
            jobs,
            worker.numeric_class.clone(),
        ]
    };
    let header = ["NAME", "STATE", "THREADS", "MEMORY", "JOBS", "CLASS"].map(str::to_owned);
    table(&std::iter::once(header).chain(workers.iter().map(row)).collect::<Vec<_>>())
}

pub fn tokens(tokens: &[Token]) -> String {
    table(&Vec::from_iter(tokens.iter().map(|token| [token.name.clone(), word(token, "role")])))
}

/// What `kshot check` found. `trial` is a rehearsal and the bytes that it took, or why no worker could make one.
pub fn check(name: &str, summary: &DataSummary, trial: Result<(Rehearsal, u64), Failure>) -> String {
    let mut rows =
        vec![("job", format!("{name} is valid")), ("data", data(summary)), ("digest", summary.digest.clone())];
    match trial {
        Ok((Rehearsal { layout, seconds }, bytes)) => rows.extend([
            (
                "model",
                format!("{} trained weights", layout.ranges(Role::Trained).map(|range| range.len()).sum::<usize>()),
            ),
            (
                "time",
                format!(
                    "about {} on one worker like this one",
                    HumanDuration(Duration::from_secs_f64(seconds.max(1.0)))
                ),
            ),
            ("memory", format!("about {}, not counting a GPU's", HumanBytes(bytes))),
        ]),
        Err(cause) => rows.push(("model", format!("skipped, because {cause}"))),
    }
    columns(rows)
}

fn result_rows(result: &JobResult) -> Vec<Row> {
    let mut rows = Vec::from_iter(result.data.as_ref().map(|summary| ("data", data(summary))));
    for NumericChange { update, numeric_class, .. } in &result.numeric_changes {
        rows.push(("numerics", format!("changed after {update} updates, to {numeric_class}")));
    }
    if let Some(summary) = &result.few_label {
        rows.extend(few_label(summary));
        return rows;
    }
    rows.extend(result.protocol.as_ref().map(|own| ("protocol", protocol(own))));
    if let Some(Pretraining { source, may_have_seen_test_classes, train }) = &result.pretraining {
        let seen = if *may_have_seen_test_classes { "may have seen" } else { "has not seen" };
        rows.extend(source.as_ref().map(|source| ("pre-trained", format!("{source}, which {seen} the test classes"))));
        rows.extend(train.as_ref().map(|train| ("pre-training", training(train, "batches"))));
    }
    rows.extend(result.train.as_ref().map(|train| ("training", training(train, "episodes"))));
    let chosen = |best: Score| {
        if result.train.is_some() { format!("{best}, best after {} updates", best.update) } else { best.to_string() }
    };
    rows.extend(result.validation.map(|best| ("validation", chosen(best))));
    let control = match result.control_kind() {
        Control::Centroid => "by the nearest centroid of the same features",
        Control::Average => "by the plain average of the members",
        _ => "with the untrained weights",
    };
    rows.extend(result.control.map(|score| ("control", format!("{score} {control}"))));
    let variant = |Variant { name, score }: &Variant| ("variant", format!("{} {name}", score.unwrap_or_default()));
    rows.extend(result.variants.iter().map(variant));
    let unseen = |test: Score| if test.accuracy.is_some() { "of held-out classes" } else { "of new functions" };
    rows.extend(result.test.map(|test| ("test", format!("{test} on {} episodes {}", test.episodes, unseen(test)))));
    if let Some(own) = result.calibration {
        rows.extend(calibration(
            [own.uncalibrated_error, own.error],
            [own.uncalibrated_log_likelihood, own.log_likelihood],
        ));
        rows.extend(own.band.map(|band| {
            ("95% band", format!("± {band:.3} on average, and holds {}% of the targets", percent(own.coverage(), None)))
        }));
    }
    rows.extend(result.sparsity.as_ref().map(|sparsity| ("sparsity", sparsity.to_string())));
    rows.extend(groups(&result.groups).map(|text| ("groups", text)));
    rows.extend(
        result
            .embedding
            .map(|embedding| ("embedding", format!("{} rows of {} features", embedding.rows, embedding.width))),
    );
    rows
}

/// Each pair is without the model's temperature, and with it.
pub fn calibration(errors: [f64; 2], log_likelihoods: [f64; 2]) -> [Row; 2] {
    let ([before, after], [raw, scaled]) = (errors.map(|own| percent(own, None)), log_likelihoods);
    [
        ("calibration", format!("{after}% error, from {before}% uncalibrated")),
        ("likelihood", format!("{scaled:.3} nats a query, from {raw:.3} uncalibrated")),
    ]
}

fn few_label(summary: &FewLabelSummary) -> Vec<Row> {
    let FewLabelSummary { method, control, features, protocol, lines, unknown, .. } = summary.clone();
    let mut rows = vec![("features", features), ("protocol", protocol), ("method", method)];
    rows.extend(lines.first().map(|_| ("control", control)));
    rows.extend(summary.loses.then(|| ("warning", "the method does not beat its control here".to_owned())));
    rows.extend(
        (unknown > 0).then(|| ("unknown", format!("{unknown} rows, which no path in the graph joins to a label"))),
    );
    rows.extend(summary.coverage.map(|Coverage { radius, lower_bound, gap, timed_out }| {
        let stop = if timed_out { "; time ran out, so another machine may choose otherwise" } else { "" };
        (
            "radius",
            format!("{radius:.4}, and at least {lower_bound:.4} for any choice: a gap of {:.1}%{stop}", 100.0 * gap),
        )
    }));
    rows.extend(summary.to_label.as_ref().map(|file| ("next", format!("fill in {file}, and run the job again"))));
    rows
}

/// The table of a few-label job.
fn scores(result: &JobResult) -> String {
    let Some(summary) = result.few_label.as_ref().filter(|summary| !summary.lines.is_empty()) else {
        return String::new();
    };
    let row = |line: &ScoreLine| {
        let [method, control] = [line.method, line.control].map(Option::unwrap_or_default);
        let gain = method.accuracy() - control.accuracy();
        let [method, control] = [method, control].map(|score| percent(score.accuracy(), Some(score.ci95)));
        [
            line.name.clone(),
            method,
            control,
            format!("{}{}", if gain < 0.0 { "" } else { "+" }, percent(gain, line.gain_ci95)),
        ]
    };
    let header = ["%", &summary.method, "control", "gain"].map(str::to_owned);
    format!("\n{}", table(&Vec::from_iter([header].into_iter().chain(summary.lines.iter().map(row)))))
}

fn protocol(protocol: &Protocol) -> String {
    let &Protocol { ways, shots, queries, unlabelled, within_group, dirichlet, .. } = protocol;
    let queries = format!("{queries} {}", if queries == 1 { "query" } else { "queries" });
    if ways == 1 {
        return format!("{shots}-shot regression, {queries}");
    }
    let mut parts = vec![format!("{ways}-way {shots}-shot"), format!("{queries} a class")];
    parts.extend(dirichlet.map(|concentration| format!("unbalanced by Dirichlet({concentration})")));
    parts.extend((unlabelled > 0).then(|| format!("{unlabelled} unlabelled a class")));
    parts.extend(within_group.then(|| "within one group".to_owned()));
    parts.push(word(protocol, "normalization"));
    parts.join(", ")
}

fn training(train: &TrainSummary, unit: &str) -> String {
    let mut text =
        format!("{} updates in {:.1} s, {:.1} {unit}/s", train.updates, train.seconds, train.episodes_per_second);
    if train.skipped_updates > 0 {
        text += &format!(", {} updates skipped as not finite", train.skipped_updates);
    }
    if train.stopped_early { text + ", stopped early" } else { text }
}

fn groups(groups: &[GroupScore]) -> Option<String> {
    let order = |a: &&GroupScore, b: &&GroupScore| a.accuracy.total_cmp(&b.accuracy);
    let [worst, best] = [groups.iter().min_by(order)?, groups.iter().max_by(order)?]
        .map(|group| format!("{:.1}% ({})", 100.0 * group.accuracy, group.name));
    (groups.len() > 1).then(|| format!("{}, from {worst} to {best}", groups.len()))
}

fn data(summary: &DataSummary) -> String {
    let mut text = word(summary, "source") + if summary.synthetic { " (synthetic)" } else { "" };
    if summary.images > 0 {
        text += &format!(
            ", {} {}",
            summary.images,
            if summary.source() == Source::Embeddings { "vectors" } else { "images" }
        );
    }
    if let Some(ClassCounts { train, val, test }) = summary.classes {
        text += &format!("; {train} train, {val} val and {test} test classes");
    }
    if summary.test_source.is_some() {
        text += &format!(", the last from {}", word(summary, "test_source"));
    }
    text
}

fn state(job: &Job) -> String {
    if job.waiting.is_empty() { word(job, "state") } else { format!("waiting: {}", job.waiting) }
}

fn progress(job: &Job) -> String {
    format!("{}/{}", job.done, job.total)
}
