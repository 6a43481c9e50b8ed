use kshot_kernels::product;
use tch::{Kind, Tensor};

/// Row after row.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Matrix {
    pub values: Vec<f32>,
    pub width: usize,
}

impl Matrix {
    /// From a tensor of two axes.
    pub fn of(tensor: &Tensor) -> Self {
        let mut values = vec![0.0; tensor.numel()];
        tensor.to_kind(Kind::Float).copy_data(&mut values, tensor.numel());
        Self { values, width: tensor.size()[1] as usize }
    }

    pub fn of_rows<const WIDTH: usize>(rows: impl IntoIterator<Item = [f32; WIDTH]>) -> Self {
        Self { values: rows.into_iter().flatten().collect(), width: WIDTH }
    }

    pub fn count(&self) -> usize {
        self.values.len() / self.width
    }

    pub fn row(&self, index: usize) -> &[f32] {
        &self.values[index * self.width..][..self.width]
    }

    pub fn rows(&self) -> impl Iterator<Item = &[f32]> {
        self.values.chunks(self.width)
    }

    pub fn tensor(&self) -> Tensor {
        Tensor::from_slice(&self.values).view([self.count() as i64, self.width as i64])
    }

    pub fn double(&self) -> Tensor {
        self.tensor().to_kind(Kind::Double)
    }

    pub fn above(&self, other: &Self) -> Self {
        Self { values: [self.values.as_slice(), &other.values].concat(), width: self.width }
    }

    pub fn select(&self, rows: &[usize]) -> Self {
        Self { values: rows.iter().map(|&row| self.row(row)).collect::<Vec<_>>().concat(), width: self.width }
    }

    pub fn times(&self, other: &Self) -> Self {
        Self { values: product((&self.values, self.width), false, (&other.values, other.width)), width: other.width }
    }

    pub fn transposed_times(&self, other: &Self) -> Self {
        Self { values: product((&self.values, self.width), true, (&other.values, other.width)), width: other.width }
    }

    /// The products of its rows with each other. Only a triangle of blocks is computed.
    pub fn gram(&self) -> Self {
        const BLOCK: usize = 32;
        let (count, width) = (self.count(), self.width);
        let (mut values, mut columns) = (vec![0.0; count * count], vec![0.0; BLOCK * width]);
        for (block, first) in self.values.chunks(BLOCK * width).zip((0..).step_by(BLOCK)) {
            let (columns, rows) = (&mut columns[..block.len()], block.len() / width);
            transpose::transpose(block, columns, width, rows);
            let products = product((&self.values[..(first + rows) * width], width), false, (columns, rows));
            for (row, own) in products.chunks(rows).enumerate() {
                for (other, &value) in (first..).zip(own) {
                    (values[row * count + other], values[other * count + row]) = (value, value);
                }
            }
        }
        Self { values, width: count }
    }

    /// Adds `row` to each of its own.
    pub fn plus(mut self, row: &[f32]) -> Self {
        self.values
            .chunks_mut(self.width)
            .for_each(|own| own.iter_mut().zip(row).for_each(|(own, value)| *own += value));
        self
    }

    /// Takes each column's mean from it, and gives the means.
    pub fn centre(&mut self) -> Vec<f32> {
        let (mut sums, count) = (vec![0.0; self.width], self.count().max(1) as f64);
        self.rows().for_each(|row| sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value)));
        let means: Vec<_> = sums.into_iter().map(|sum| (sum / count) as f32).collect();
        for row in self.values.chunks_mut(self.width) {
            row.iter_mut().zip(&means).for_each(|(value, mean)| *value -= mean);
        }
        means
    }
}
