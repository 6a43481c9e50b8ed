//! Graph min-cut (Blum and Chawla 2001): the labelling with the fewest edges between classes.
//!
//! For two classes that is one maximum flow. For more it is NP-hard, so each class is cut from all the others, and the
//! one whose cut is largest takes what is left, which is within twice the least (Dahlhaus et al. 1994).

use kshot_kernels::note_progress;
use petgraph::{
    algo::maximum_flow::dinics,
    graph::{DiGraph, NodeIndex},
    visit::EdgeRef,
};

use super::{Matrix, graph::Graph};

pub fn label(graph: &Graph, classes: usize) -> Matrix {
    let cuts = Vec::from_iter((0..classes as u32).map(|class| isolate(graph, class)));
    let largest = (0..classes).max_by_key(|&class| cuts[class].0).unwrap_or(0);
    let mut labels = graph.labels.clone();
    for (class, (_, inside)) in cuts.iter().enumerate().filter(|(class, _)| *class != largest) {
        inside.iter().for_each(|&node| labels[node] = Some(class as u32));
    }
    graph.flood(&mut labels, |class| class as usize == largest);
    // That class may have no label in some component.
    graph.flood(&mut labels, |_| true);
    graph.decisions(&labels)
}

/// The size of the least cut between `class` and the other labels, and the fewest unlabelled nodes on its side.
fn isolate(graph: &Graph, class: u32) -> (u32, Vec<usize>) {
    note_progress();
    let (mut network, [source, sink]) =
        (DiGraph::<(), u32>::new(), [0, 1].map(|end| NodeIndex::new(graph.nodes() + end)));
    (0..graph.nodes() + 2).for_each(|_| _ = network.add_node(()));
    let place =
        |node: usize| graph.labels[node].map_or(NodeIndex::new(node), |own| if own == class { source } else { sink });
    for (from, to) in (0..graph.nodes()).flat_map(|node| graph.neighbours(node).map(move |other| (node, other))) {
        if place(from) != sink && place(to) != source {
            network.add_edge(place(from), place(to), 1);
        }
    }
    let (size, flows) = dinics(&network, source, sink);

    let (mut reached, mut stack, mut inside) = (vec![false; network.node_count()], vec![source], Vec::new());
    reached[source.index()] = true;
    while let Some(node) = stack.pop() {
        let forward = network.edges(node).filter(|edge| flows[edge.id().index()] == 0).map(|edge| edge.target());
        let back = network.edges_directed(node, petgraph::Incoming).filter(|edge| flows[edge.id().index()] > 0);
        for other in forward.chain(back.map(|edge| edge.source())) {
            if !std::mem::replace(&mut reached[other.index()], true) {
                inside.push(other.index());
                stack.push(other);
            }
        }
    }
    (size, inside)
}
