//! From the operands of a routine to matrices, and from its answer to an output.

use std::{borrow::Cow, collections::HashMap};

use bytes::Bytes;
use kshot_jobs::Output;
use kshot_learn::routines::{self, Answer, Matrix, Model, Stage};
use kshot_proto::v1::{Failure, Operand, Routine, Size};

use crate::context::malformed;

pub fn run(routine: &Routine, inputs: &HashMap<Bytes, Bytes>) -> Result<Output, Failure> {
    let operands: Option<_> = routine.operands.iter().map(|operand| load(operand, inputs)).collect();
    let Answer { model, matrices } = routines::run(routine, operands.ok_or_else(|| malformed("one of its operands"))?)?;
    let mut output = Output::default();
    output.findings.stages = model.0.into_iter().map(|stage| stage.into_wire(&mut output.values)).collect();
    for matrix in matrices {
        output.findings.sizes.push(Size { rows: matrix.count() as u32, columns: matrix.width as u32 });
        output.values.extend(matrix.values);
    }
    Ok(output)
}

fn load(operand: &Operand, inputs: &HashMap<Bytes, Bytes>) -> Option<Matrix> {
    let (shards, width, runs) = (operand.shards.as_ref()?, operand.width as usize, operand.runs.as_chunks().0);
    let each = if operand.pixels { width } else { width * size_of::<f32>() };
    let mut values = Vec::with_capacity(runs.iter().map(|&[_, count]| count as usize * width).sum());
    for &[mut row, count] in runs {
        let end = row.checked_add(count)?;
        while row < end {
            let (shard, first) = (row.checked_div(shards.images_per_shard)?, row % shards.images_per_shard);
            let count = (end - row).min(shards.images_per_shard - first);
            let bytes =
                inputs.get(shards.objects.get(&shard)?)?.get(first as usize * each..(first + count) as usize * each)?;
            match operand.pixels {
                true => values.extend(bytes.iter().map(|&value| f32::from(value) * (1.0 / 255.0))),
                false => values.extend_from_slice(&floats(bytes)),
            }
            row += count;
        }
    }
    let stage = |(stage, id)| Stage::from_wire(stage, &floats(inputs.get::<Bytes>(id)?));
    let model = Model(operand.stages.iter().zip(&operand.weights).map(stage).collect::<Option<_>>()?);
    let rows = Matrix { values, width };
    Some(if model.0.is_empty() { rows } else { model.apply(&rows) })
}

/// A copy only if the `bytes` are not aligned.
fn floats(bytes: &[u8]) -> Cow<'_, [f32]> {
    bytemuck::try_cast_slice(bytes).map_or_else(|_| bytemuck::pod_collect_to_vec(bytes).into(), Cow::from)
}
