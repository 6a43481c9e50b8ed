//! Running the routines of `routine.proto`, over shards where a table is large.

use kshot_data::PackWriter;
use kshot_proto::{
    Object, ObjectId,
    v1::{Failure, Neighbours, Operation, Plain, Routine, operation, routine::Kind, stage},
};
use prost::Message;

use super::{Desk, Fitted, Result, Table};
use crate::{
    Output, Task,
    extraction::{BATCH, embedding_task},
};

/// The rows of a shard follow from the table alone, so no bit depends on the workers.
const SHARD_VALUES: usize = 1 << 22;
const MOST_SHARD_ROWS: usize = 1 << 14;
/// The rows whose neighbours one task finds.
const QUERIES: usize = 4096;

pub struct Answer {
    pub model: Vec<Fitted>,
    /// Each with its width.
    pub matrices: Vec<(Vec<f32>, usize)>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Decision {
    /// `None` where no label reaches.
    pub class: Option<u32>,
    pub confidence: f32,
    pub margin: f32,
    pub entropy: f32,
}

/// The best seen class and the best unseen one, and how far the first leads.
#[derive(Clone, Copy)]
pub struct Rivals {
    pub seen: u32,
    pub unseen: u32,
    pub lead: f32,
}

fn malformed() -> Failure {
    Failure::internal("a worker returned matrices that are not those of its routine")
}

impl Answer {
    fn of(Output { findings, values }: Output) -> Result<Self> {
        if !values.iter().all(|value| value.is_finite()) {
            let problem = "a result is not finite in float32; the data has values too large for it, so scale them down";
            return Err(Failure::bad_input(problem));
        }
        let mut rest = values.as_slice();
        let mut take = |count: usize| rest.split_off(..count).expect("the output has been checked").to_vec();
        let fitted = |stage: kshot_proto::v1::Stage| Fitted {
            weights: Object::from_floats(take(stage.layout.as_ref().map_or(0, |own| own.elements()))),
            stage,
        };
        let model = findings.stages.into_iter().map(fitted).collect();
        let sizes = findings.sizes.iter().map(|size| (size.rows as usize, size.columns as usize));
        Ok(Self { model, matrices: sizes.map(|(rows, width)| (take(rows * width), width)).collect() })
    }

    /// The matrix at `index`, which has that many `rows`.
    pub fn rows<const WIDTH: usize>(&self, index: usize, rows: usize) -> Result<&[[f32; WIDTH]]> {
        Ok(self.matrix(index, rows, WIDTH)?.as_chunks().0)
    }

    pub fn matrix(&self, index: usize, rows: usize, width: usize) -> Result<&[f32]> {
        let fits = |own: &&(Vec<f32>, usize)| own.1 == width && own.0.len() == rows * width;
        self.matrices.get(index).filter(fits).map(|own| own.0.as_slice()).ok_or_else(malformed)
    }

    pub fn decisions(&self, rows: usize) -> Result<Vec<Decision>> {
        let decision = |&[class, confidence, margin, entropy]: &[f32; 4]| Decision {
            class: (class as u32).checked_sub(1),
            confidence,
            margin,
            entropy,
        };
        Ok(self.rows(0, rows)?.iter().map(decision).collect())
    }

    pub fn rivals(&self, index: usize, rows: usize) -> Result<Vec<Rivals>> {
        let rivals = |&[seen, one, unseen, other]: &[f32; 4]| Rivals {
            seen: seen as u32,
            unseen: unseen as u32,
            lead: one - other,
        };
        Ok(self.rows(index, rows)?.iter().map(rivals).collect())
    }

    /// Its one stage.
    pub fn stage(mut self) -> Result<Fitted> {
        self.model.pop().ok_or_else(malformed)
    }
}

fn task(routine: Routine, tables: &[&Table]) -> Task {
    let mut inputs = Vec::new();
    let operands = tables.iter().map(|table| table.operand(&mut inputs)).collect();
    inputs.sort_by_key(Object::id);
    inputs.dedup_by_key(|input| input.id());
    let kind = Some(operation::Kind::Routine(Routine { operands, ..routine }));
    Task { operation: Operation { kind, ..Operation::default() }, inputs, urgent: false, values: None }
}

fn shards(table: &Table) -> Vec<Table> {
    table.chunks((SHARD_VALUES / table.width).clamp(256, MOST_SHARD_ROWS))
}

impl Desk {
    /// For what is quicker to compute again than to keep.
    pub async fn run(&self, kind: Kind, tables: &[&Table]) -> Result<Answer> {
        Answer::of(self.ask(task(Routine { kind: Some(kind), ..Routine::default() }, tables)).await)
    }

    /// Its answer goes into the checkpoints, and completes this desk's share of the work.
    pub async fn keep(&self, routine: Routine, tables: &[&Table]) -> Result<Answer> {
        let task = task(routine, tables);
        let key = ObjectId::of(&task.operation.encode_to_vec());
        let known = self.shared.lock().journal.get(key);
        let output = match known {
            Some(output) => output,
            None => {
                let output = self.ask(task).await;
                self.shared.lock().journal.put(key, &output);
                output
            }
        };
        self.advance(1.0);
        Answer::of(output)
    }

    /// Networks are run now, and the other stages by whoever reads the table.
    pub async fn apply(&self, table: &Table, model: &[Fitted]) -> Result<Table> {
        let mut table = table.clone();
        for fitted in model {
            let Some(stage::Kind::Network(network)) = &fitted.stage.kind else {
                table = table.then(fitted.clone());
                continue;
            };
            let input =
                if network.input() == kshot_proto::v1::Input::Images { table } else { self.floats(&table).await? };
            let (batches, width) = (input.chunks(BATCH), fitted.stage.width as usize);
            let part = self.part(batches.len());
            let embed = async |batch: Table| {
                let output =
                    self.ask(embedding_task(network, &fitted.weights, width, &batch.pack, &batch.samples())).await;
                part.advance(1.0);
                match output.values.iter().all(|value| value.is_finite()) {
                    true => Ok((output.values, width)),
                    false => Err(Failure::bad_input("the backbone gives features that are not finite")),
                }
            };
            table = self.gather(batches.into_iter().map(embed).collect()).await?;
        }
        Ok(table)
    }

    /// The same rows as stored floats, so that its stages are applied only once.
    pub async fn floats(&self, table: &Table) -> Result<Table> {
        if table.stages.is_empty() && table.image.is_none() {
            return Ok(table.clone());
        }
        self.gather(shards(table).into_iter().map(|shard| self.load_shard(shard)).collect()).await
    }

    /// Its values, row after row.
    pub async fn load(&self, table: &Table) -> Result<Vec<f32>> {
        let parts = self.all(shards(table).into_iter().map(|shard| self.load_shard(shard)).collect()).await?;
        Ok(parts.into_iter().flat_map(|part| part.0).collect())
    }

    async fn load_shard(&self, shard: Table) -> Result<(Vec<f32>, usize)> {
        let matrix = self.run(Kind::Load(Plain {}), &[&shard]).await?.matrices.pop();
        matrix.filter(|(values, width)| *width > 0 && values.len() == width * shard.count()).ok_or_else(malformed)
    }

    async fn gather(&self, parts: Vec<impl Future<Output = Result<(Vec<f32>, usize)>>>) -> Result<Table> {
        let (mut writer, mut count) = (None, 0);
        let take = |(values, width): (Vec<f32>, usize)| {
            count += values.len() / width;
            let (writer, _) =
                writer.get_or_insert_with(|| (PackWriter::new(width * size_of::<f32>(), &self.spool), width));
            Ok(writer.write(bytemuck::cast_slice(&values))?)
        };
        self.in_turn(parts, take).await?;
        let (writer, width) = writer.expect("no table is empty");
        Ok(Table::new(writer.finish()?, count, width, None))
    }

    /// What a `model` that ends in scores says of each row.
    pub async fn decide(&self, table: &Table, model: &[Fitted]) -> Result<Vec<Decision>> {
        let decide = async |shard: Table| self.run(Kind::Decide(Plain {}), &[&shard]).await?.decisions(shard.count());
        let scores = self.aside().apply(table, model).await?;
        Ok(self.all(shards(&scores).into_iter().map(decide).collect()).await?.concat())
    }

    /// The mean and the sample covariance, or only its diagonal unless it is wanted `full`. Each shard's sums are about its
    /// own mean, and are merged as in Chan, Golub and LeVeque 1979.
    pub async fn moments(&self, table: &Table, full: bool) -> Result<[Vec<f32>; 2]> {
        let (width, height) = (table.width, if full { table.width } else { 1 });
        let (mut count, mut mean, mut sums) = (0.0, vec![0.0; width], vec![0.0; height * width]);
        let merge = |(more, answer): (f64, Answer)| {
            let offsets =
                Vec::from_iter(answer.matrix(0, 1, width)?.iter().zip(&mean).map(|(&own, all)| f64::from(own) - all));
            let weight = count * more / (count + more);
            for (at, (sum, &own)) in sums.iter_mut().zip(answer.matrix(1, height, width)?).enumerate() {
                *sum += f64::from(own) + weight * offsets[at % width] * offsets[if full { at / width } else { at }];
            }
            count += more;
            mean.iter_mut().zip(offsets).for_each(|(mean, offset)| *mean += offset * more / count);
            Ok(())
        };
        let of_shard = async |shard: Table| Ok((shard.count() as f64, self.run(Kind::Moments(full), &[&shard]).await?));
        self.in_turn(shards(table).into_iter().map(of_shard).collect(), merge).await?;
        let covariance = sums.into_iter().map(|sum| (sum / (count - 1.0).max(1.0)) as f32).collect();
        Ok([mean.into_iter().map(|mean| mean as f32).collect(), covariance])
    }

    /// The stage that `kind` makes of the mean and the covariance of `table`.
    pub async fn of_covariance(&self, kind: Kind, table: &Table) -> Result<Fitted> {
        let [mean, covariance] = self.moments(table, true).await?.map(|values| Table::of_floats(values, table.width));
        self.run(kind, &[&mean, &covariance]).await?.stage()
    }

    /// The numbers of each row's `count` nearest others, and their squared distances.
    pub async fn neighbours(&self, table: &Table, count: usize) -> Result<[Vec<f32>; 2]> {
        let (part, mut found) = (self.part(table.count().div_ceil(QUERIES)), [Vec::new(), Vec::new()]);
        let find = async |first: usize| {
            let rows = QUERIES.min(table.count() - first);
            let wanted = Neighbours { count: count as u32, first_row: first as u32, rows: rows as u32 };
            Ok((
                rows,
                part.keep(Routine { kind: Some(Kind::Neighbours(wanted)), ..Routine::default() }, &[table]).await?,
            ))
        };
        let take = |(rows, answer): (usize, Answer)| {
            (0..2).try_for_each(|index| answer.matrix(index, rows, count).map(|values| found[index].extend(values)))
        };
        self.in_turn((0..table.count()).step_by(QUERIES).map(find).collect(), take).await?;
        if found[0].iter().all(|row| (0.0..table.count() as f32).contains(row)) { Ok(found) } else { Err(malformed()) }
    }

    pub fn spool(&self) -> &kshot_data::Spool {
        &self.spool
    }
}
