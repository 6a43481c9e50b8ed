//! Minimax-path nearest neighbours (Kim and Choi 2007): a row takes the label that it can reach by the path whose longest
//! edge is shortest. Such paths run along a minimum spanning forest, which Prim's method grows from the labels.

use std::{cmp::Reverse, collections::BinaryHeap};

use super::{Matrix, graph::Graph};

pub fn label(graph: &Graph) -> Matrix {
    let mut labels = graph.labels.clone();
    // The bits of floats that are not negative are in their order.
    let leaving =
        |node: usize, class| graph.edges(node).map(move |(other, length)| Reverse((length.to_bits(), other, class)));
    let seeds = graph.labels.iter().enumerate().filter_map(|(node, label)| Some(leaving(node, (*label)?)));
    let mut frontier = BinaryHeap::from_iter(seeds.flatten());
    while let Some(Reverse((_, node, class))) = frontier.pop() {
        if labels[node].is_none() {
            labels[node] = Some(class);
            frontier.extend(leaving(node, class).filter(|edge| labels[edge.0.1].is_none()));
        }
    }
    graph.decisions(&labels)
}
