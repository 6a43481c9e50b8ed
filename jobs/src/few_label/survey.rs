//! Some rows of a few-label job's data with their features, for `kshot inspect` to map.

use kshot_data::{Preprocessing, Rng};
use kshot_proto::spec::{FewLabelSpec, Goal};

use super::{FittedModel, active::answers, study::Study};
use crate::{
    inference::{
        Workers,
        inspect::{MOST_POINTS, Point},
    },
    pretrained::Pretrained,
    script::{Desk, Result, Script},
};

/// The rows that the job left in `folder` to be labelled, and a sample of the others. The features are those that the
/// method works on, or those of the network that it trained for its `model`.
pub fn survey(
    spec: &FewLabelSpec,
    folder: &str,
    model: Option<Pretrained>,
    workers: &mut dyn Workers,
) -> Result<(Vec<Point>, Vec<f32>)> {
    let mut study = Study::new(spec, workers.spool())?;
    if let Goal::Adapt(own, _) = &spec.goal {
        study.spec.data.domain = own.domains.first().cloned().or(study.spec.data.domain);
    }
    let (mut pool, mut rows) = (study.read_data()?, Vec::new());
    if matches!(spec.goal, Goal::Active(..)) && pool.labels.contains(&None) {
        answers::take(&mut pool, Some(folder))?;
        rows = answers::picks(&pool, folder)?;
    }
    rows.truncate(MOST_POINTS / 2);
    let (picked, count) = (rows.len(), pool.labels.len());
    let others =
        Rng::new(spec.seed, "survey", 0).choose(count.min(MOST_POINTS), count).into_iter().map(|row| row as u32);
    rows.extend(Vec::from_iter(others.filter(|row| !rows.contains(row)).take(MOST_POINTS - picked)));

    let model = model.filter(|_| spec.trains_backbone()).map(FittedModel::new).transpose()?;
    let (pool, rows) = (&pool, &rows);
    let features = |desk: Desk| async move {
        let table = study.features(&desk, pool, None).await?.table.select(rows);
        let trained = model.as_ref().filter(|_| !spec.frozen && spec.features.is_none()).and_then(FittedModel::network);
        desk.load(&desk.apply(&table, trained.unwrap_or_default()).await?).await
    };
    let features = Script::new(&workers.spool().clone(), features).run(workers)?;
    let point = |(place, &row): (usize, &u32)| {
        let class = pool.labels[row as usize].map(|label| pool.classes[label as usize].clone());
        Point { picked: place < picked, ..Point::new(&pool.catalog, row, Preprocessing::of(&pool.data), class) }
    };
    Ok((rows.iter().enumerate().map(point).collect(), features))
}
