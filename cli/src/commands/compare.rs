//! `kshot compare`: several runs on the same episodes.

use kshot_jobs::inference::{Comparison, Entrant, Model, compare};
use kshot_proto::v1::{Failure, JobSpec};

use super::{
    scratch,
    test_episodes::{TestEpisodes, job_of, problem},
};
use crate::{
    files,
    text::{Style, percent},
    workers::WorkerArguments,
};

#[derive(clap::Args)]
pub struct Compare {
    /// Output folders or hub models. Runs that differ only in their seed make one row, and the first row is the reference
    #[arg(required = true, value_name = "DIR|NAME")]
    models: Vec<String>,
    #[command(flatten)]
    episodes: TestEpisodes,
    #[arg(long, value_enum, default_value_t = Style::Table)]
    format: Style,
    #[command(flatten)]
    workers: WorkerArguments,
}

impl Compare {
    pub async fn execute(self) -> Result<String, Failure> {
        let Self { models, episodes, format, workers } = self;
        let jobs = models.iter().map(|model| job_of(model)).collect::<Result<Vec<_>, _>>()?;
        // Each entrant's name, its models, and whether it is the control.
        let mut entrants: Vec<(String, Vec<_>, bool)> = Vec::new();
        let mut recipes = Vec::new();
        for (model, job) in models.iter().zip(&jobs) {
            let recipe = job.clone().map(|job| JobSpec { seed: None, name: None, ..job });
            match recipes.iter().position(|known: &Option<JobSpec>| known.is_some() && *known == recipe) {
                Some(known) => entrants[known].1.push(files::model(model)?),
                None => {
                    entrants.push((model.trim_end_matches('/').to_owned(), vec![files::model(model)?], false));
                    recipes.push(recipe);
                }
            }
        }
        // A mistyped folder should be found before the others have been scored.
        entrants.iter().flat_map(|entrant| &entrant.1).try_for_each(|from| Model::load(from, true).map(drop))?;
        entrants.push((format!("centroid of {}", entrants[0].0), entrants[0].1.clone(), true));

        let work = scratch::session(&workers, move |workers| {
            let (set, sets) = episodes.open(jobs.into_iter().flatten().next(), workers.spool())?;
            let mut tables: Vec<Vec<Entrant>> = sets.iter().map(|_| Vec::new()).collect();
            for (name, runs, centroid) in entrants {
                let models = runs.iter().map(|from| Model::load(from, centroid)).collect::<Result<Vec<_>, _>>()?;
                let name = if models[0].is_transductive() { name + ", transductive" } else { name };
                tables.iter_mut().for_each(|table| table.push(Entrant { name: name.clone(), runs: Vec::new() }));
                for model in models {
                    for (table, run) in tables.iter_mut().zip(set.evaluate(&model, &sets, workers)?) {
                        table.last_mut().expect("it has just been added").runs.push(run);
                    }
                }
            }
            let rows = sets
                .iter()
                .zip(&tables)
                .flat_map(|(trials, table)| compare(table).into_iter().map(|row| (problem(trials), row)));
            Ok(render(rows.collect(), format))
        });
        work.await
    }
}

fn render(rows: Vec<(String, Comparison)>, style: Style) -> String {
    let seen = |row: &Comparison| if row.may_have_seen_classes { "maybe" } else { "no" }.to_owned();
    if let Style::Csv = style {
        let header = [
            "model",
            "problem",
            "accuracy",
            "ci95",
            "difference",
            "difference_ci95",
            "seeds",
            "seed_deviation",
            "seen_classes",
        ];
        let number = |value: Option<f64>| value.map(|value| format!("{value:.6}")).unwrap_or_default();
        let cells = |(problem, row): (String, Comparison)| {
            let (difference, ci95) = row.difference.unzip();
            let [a, b, c, d, e] =
                [Some(row.accuracy.0), row.accuracy.1, difference, ci95.flatten(), row.spread].map(number);
            [row.name.clone(), problem, a, b, c, d, row.seeds.to_string(), e, seen(&row)]
        };
        return style
            .render(&Vec::from_iter([header.map(str::to_owned)].into_iter().chain(rows.into_iter().map(cells))));
    }
    let header =
        ["model", "problem", "accuracy, %", "paired difference", "seeds", "their deviation", "has seen the classes"];
    let cells = |(problem, row): (String, Comparison)| {
        let difference =
            row.difference.map(|(gain, ci95)| format!("{}{}", if gain > 0.0 { "+" } else { "" }, percent(gain, ci95)));
        let (accuracy, spread) =
            (percent(row.accuracy.0, row.accuracy.1), row.spread.map(|spread| percent(spread, None)));
        [
            row.name.clone(),
            problem,
            accuracy,
            difference.unwrap_or_default(),
            row.seeds.to_string(),
            spread.unwrap_or_default(),
            seen(&row),
        ]
    };
    style.render(&Vec::from_iter([header.map(str::to_owned)].into_iter().chain(rows.into_iter().map(cells))))
}
