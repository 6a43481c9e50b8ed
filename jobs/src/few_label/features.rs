//! From a set's rows to the features that its method works on.

use kshot_proto::{
    spec::SpecError,
    v1::{Failure, routine::Kind, stage},
};

use super::{set::Set, study::Study};
use crate::script::{Desk, Fitted, Network, Result, Table};

/// Of rows whose covariance is needed.
const MOST_COLUMNS: usize = 4096;
/// A worker holds all of a set's features at once, which makes these 4 GiB.
const MOST_VALUES: usize = 1 << 30;

/// Rows as a method takes them, and the model that makes them so.
pub struct Features {
    pub table: Table,
    pub model: Vec<Fitted>,
}

impl Study {
    /// The statistics are those of all the rows, or of those that are `measured`.
    pub async fn features(&self, desk: &Desk, set: &Set, measured: Option<&[u32]>) -> Result<Features> {
        let mut own = Features { table: set.table.clone(), model: Vec::new() };
        let Some(options) = self.spec.features else { return Ok(own) };
        let part = |table: &Table| measured.map_or_else(|| table.clone(), |rows| table.select(rows));
        if self.spec.frozen {
            let model = self.model_of(&set.table, self.pretrained.as_ref().and_then(|own| own.card.network.clone()));
            let mut backbone = Network::new(desk, model, 0).await;
            self.pretrained.iter().try_for_each(|pretrained| pretrained.fill(&mut backbone.description))?;
            own.model = backbone.backbone();
            own.table = desk.apply(&set.table, &own.model).await?;
        }
        if own.table.count() * own.table.width > MOST_VALUES {
            let size = (own.table.count(), own.table.width);
            return Err(set
                .refuse(format!("has {} rows of {} features, and the limit is {MOST_VALUES} values", size.0, size.1)));
        }
        if let Some(how) = options.normalize {
            own.push(Fitted::new(stage::Kind::Normalize(how), []));
        }
        if options.standardize() {
            own.push(standardization(desk, &part(&own.table)).await?);
        }
        if let Some(components) = options.pca {
            own.push(principal(desk, &part(&own.table), components, "features.pca").await?);
        }
        // Pixels are a quarter of the size of floats, but only a backbone for images trains on them.
        if own.model.len() > usize::from(self.spec.frozen) || self.spec.train.updates.is_some() {
            own.table = desk.floats(&own.table).await?;
        }
        Ok(own)
    }
}

impl Features {
    fn push(&mut self, stage: Fitted) {
        self.table = self.table.clone().then(stage.clone());
        self.model.push(stage);
    }

    /// Those of `test`, made in the same way, or else its own.
    pub async fn queries(&self, desk: &Desk, test: Option<&Set>) -> Result<Table> {
        let Some(test) = test else { return Ok(self.table.clone()) };
        let table = desk.aside().apply(&test.table, &self.model).await?;
        if self.table.image.is_some() { Ok(table) } else { desk.floats(&table).await }
    }
}

/// The stage that keeps these `components`, which `key` asks for.
pub async fn principal(desk: &Desk, table: &Table, components: u32, key: &str) -> Result<Fitted> {
    require_narrow(table, None, &format!("`{key}`"))?;
    if components as usize > table.width {
        return Err(
            SpecError::invalid(key, format!("is {components}, but a row has only {} features", table.width)).into()
        );
    }
    desk.of_covariance(Kind::Principal(components), table).await
}

/// The stage that gives each column of `table` a mean of 0 and a deviation of 1.
pub async fn standardization(desk: &Desk, table: &Table) -> Result<Fitted> {
    let [mean, variance] = desk.moments(table, false).await?;
    // What varies less than float32 can tell is constant.
    let scale = |(variance, mean): (&f32, &f32)| {
        Some(variance.sqrt()).filter(|&own| own > 1e-6 * mean.abs()).map_or(0.0, f32::recip)
    };
    let scales = variance.iter().zip(&mean).map(scale).collect();
    Ok(Fitted::standardize(mean, scales))
}

/// Refuses rows too long for the covariance that `user` takes.
pub fn require_narrow(table: &Table, most: Option<usize>, user: &str) -> Result<()> {
    match (table.width, most.unwrap_or(MOST_COLUMNS)) {
        (width, most) if width > most => Err(Failure::bad_input(format!(
            "{user} takes at most {most} features in a row, and here there are {width}; use fewer, smaller images or a backbone"
        ))),
        _ => Ok(()),
    }
}
