//! `kshot predict`: classifying new files from a few labelled ones.

use std::io::{self, Write};

use kshot_data::{Catalog, sources};
use kshot_jobs::inference::{Classifier, Workers};
use kshot_proto::{
    document::to_json,
    spec::Draft,
    v1::{AdaptSettings, Calibration, Data, Failure, Prediction},
};
use serde_json::{Value, json};

use super::scratch;
use crate::{files, text::Style, workers::WorkerArguments};

#[derive(clap::Args)]
pub struct Predict {
    /// The output folder of a finished run, or a hub model's folder or name, such as timm/resnet18.a1_in1k
    #[arg(long, value_name = "DIR|NAME")]
    model: String,
    /// A few labelled examples of each class, such as a folder of class folders. A few-label job's model needs none
    #[arg(long, value_name = "PATH")]
    support: Option<String>,
    /// Images, or folders, archives or tables of them
    #[arg(required_unless_present = "converse", value_name = "PATH")]
    inputs: Vec<String>,
    /// Give no label to an input that is far from every class
    #[arg(long)]
    none_of_these: bool,
    /// Use the nearest centroid of the model's features, in place of its method
    #[arg(long)]
    centroid: bool,
    /// Set a key of `data` for the support and the inputs, as in --set data.label=species
    #[arg(long = "set", value_name = "KEY=VALUE")]
    overrides: Vec<String>,
    #[arg(long, value_enum, default_value_t = Style::Table)]
    format: Style,
    /// Print a line of JSON for each input
    #[arg(long, conflicts_with = "format")]
    json: bool,
    /// Stay adapted, and answer each JSON list of paths on standard input with a line of JSON
    #[arg(long, requires = "json", conflicts_with = "inputs")]
    converse: bool,
    #[command(flatten)]
    workers: WorkerArguments,
}

impl Predict {
    pub async fn execute(self) -> Result<String, Failure> {
        let settings = AdaptSettings {
            model: Some(files::model(&self.model)?),
            centroid: self.centroid,
            none_of_these: self.none_of_these,
        };
        let support = self.support.as_ref().map(|path| files::data(Draft::default(), Some(path), &self.overrides));
        let (support, paths, overrides) = (support.transpose()?, self.inputs.clone(), self.overrides.clone());
        let predictions = scratch::session(&self.workers, move |workers| {
            let examples = support.as_ref().map(|data| sources::open(data, workers.spool())).transpose()?;
            // A wrong path is refused before the model adapts.
            let inputs = (!self.converse).then(|| open(paths, &overrides, workers)).transpose()?;
            let classifier = Classifier::new(&settings, examples.as_ref().zip(support.as_ref()), workers)?;
            if support.is_some() && classifier.calibration() == Calibration::None {
                tracing::warn!("the confidences are not calibrated, which would take two examples of a class");
            }
            match inputs {
                Some((catalog, data)) => classifier.predict((&catalog, &data), workers),
                None => converse(&classifier, &overrides, workers).map(|()| Vec::new()),
            }
        });
        let predictions = predictions.await?;
        if self.json {
            return Ok(predictions.iter().map(|prediction| format!("{}\n", line(prediction))).collect());
        }
        let row = |Prediction { input, label, confidence, .. }| match label {
            Some(label) => [input, label, format!("{confidence:.3}")],
            None => [input, "(none of these)".to_owned(), String::new()],
        };
        let header = ["input", "label", "confidence"].map(str::to_owned);
        Ok(self.format.render(&Vec::from_iter([header].into_iter().chain(predictions.into_iter().map(row)))))
    }
}

/// Also gives how the first of them is read.
fn open(paths: Vec<String>, overrides: &[String], workers: &dyn Workers) -> Result<(Catalog, Data), Failure> {
    let (mut catalogs, mut first) = (Vec::new(), None);
    for path in paths {
        let data = files::data(Draft::default(), Some(&path), overrides)?;
        catalogs.push((path, sources::open(&data, workers.spool())?));
        first.get_or_insert(data);
    }
    let first = first.ok_or_else(|| Failure::bad_input("there is nothing to classify"))?;
    Ok((Catalog::joined(catalogs)?, first))
}

fn line(Prediction { input, label, confidence, candidates }: &Prediction) -> Value {
    let candidates = Vec::from_iter(candidates.iter().map(to_json));
    json!({"input": input, "label": label, "confidence": confidence, "candidates": candidates})
}

/// Says the classes, and then answers each line of standard input with one line.
fn converse(classifier: &Classifier, overrides: &[String], workers: &mut dyn Workers) -> Result<(), Failure> {
    let say = |answer: Value| writeln!(io::stdout(), "{answer}").map_err(Failure::internal);
    say(json!({"classes": classifier.classes()}))?;
    for request in io::stdin().lines() {
        let paths = serde_json::from_str(&request.map_err(Failure::internal)?).map_err(Failure::bad_input);
        let inputs = paths.and_then(|paths| open(paths, overrides, workers));
        say(match inputs.and_then(|(catalog, data)| classifier.predict((&catalog, &data), workers)) {
            Ok(predictions) => json!({"predictions": Vec::from_iter(predictions.iter().map(line))}),
            Err(failure) => json!({"failure": to_json(&failure)}),
        })?;
    }
    Ok(())
}
