//! The sparse graph in which two rows are joined if either is among the other's nearest.

use std::collections::VecDeque;

use kshot_kernels::nearest;
use kshot_proto::v1::Neighbours;

use super::{Matrix, head::Tally};

pub struct Graph {
    /// Where each node's edges start, and then where the last one's end.
    starts: Vec<usize>,
    ends: Vec<u32>,
    /// Squared.
    lengths: Vec<f32>,
    pub labels: Vec<Option<u32>>,
}

/// The numbers of the nearest other rows, and their squared distances.
pub fn neighbours(rows: &mut Matrix, wanted: Neighbours) -> [Matrix; 2] {
    rows.centre();
    let (first, width) = (wanted.first_row as usize, wanted.count as usize);
    let found = nearest(&rows.values, rows.width, first..first + wanted.rows as usize, width);
    <[_; 2]>::from(found.into_iter().map(|(row, distance)| (row as f32, distance)).unzip())
        .map(|values| Matrix { values, width })
}

impl Graph {
    pub fn new(neighbours: &Matrix, distances: &Matrix, labelled: &[u32], labels: &[u32]) -> Self {
        let mut edges = vec![Vec::new(); neighbours.count()];
        for (node, (others, lengths)) in neighbours.rows().zip(distances.rows()).enumerate() {
            for (other, &length) in others.iter().map(|&other| other as usize).zip(lengths) {
                edges[node].push((other as u32, length));
                if !neighbours.row(other).contains(&(node as f32)) {
                    edges[other].push((node as u32, length));
                }
            }
        }
        let mut graph =
            Self { starts: vec![0], ends: Vec::new(), lengths: Vec::new(), labels: vec![None; edges.len()] };
        for own in edges {
            graph.ends.extend(own.iter().map(|edge| edge.0));
            graph.lengths.extend(own.iter().map(|edge| edge.1));
            graph.starts.push(graph.ends.len());
        }
        labelled.iter().zip(labels).for_each(|(&node, &label)| graph.labels[node as usize] = Some(label));
        graph
    }

    pub fn nodes(&self) -> usize {
        self.labels.len()
    }

    pub fn neighbours(&self, node: usize) -> impl ExactSizeIterator<Item = usize> {
        self.ends[self.starts[node]..self.starts[node + 1]].iter().map(|&other| other as usize)
    }

    pub fn edges(&self, node: usize) -> impl Iterator<Item = (usize, f32)> {
        self.neighbours(node).zip(self.lengths[self.starts[node]..].iter().copied())
    }

    /// Gives each node that has no value that of the nearest node, by edges, whose value `passes`.
    pub fn flood<T: Copy>(&self, values: &mut [Option<T>], passes: impl Fn(T) -> bool) {
        let mut queue = VecDeque::from_iter((0..self.nodes()).filter(|&node| values[node].is_some_and(&passes)));
        while let Some(node) = queue.pop_front() {
            for other in self.neighbours(node) {
                if values[other].is_none() {
                    values[other] = values[node];
                    queue.push_back(other);
                }
            }
        }
    }

    /// For a method that gives only `labels`. A node's confidence is the share of it and its neighbours that agree.
    pub fn decisions(&self, labels: &[Option<u32>]) -> Matrix {
        Matrix::of_rows(labels.iter().enumerate().map(|(node, label)| {
            let Some(class) = label else { return Tally::default().decision() };
            let agreeing = self.neighbours(node).filter(|&other| labels[other] == *label).count();
            [(class + 1) as f32, (agreeing + 1) as f32 / (self.neighbours(node).len() + 1) as f32, 0.0, 0.0]
        }))
    }
}
