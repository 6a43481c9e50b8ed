//! One stream of a GPU, and the graphs that it has recorded.
//!
//! These networks are so small that launching their kernels one by one takes longer than running them. So a shape of block
//! that comes a second time is recorded, and from then on is one launch. A replay runs the same kernels on the same
//! values, so no bit depends on whether a block was replayed.

use std::{collections::HashMap, sync::Arc};

use kshot_jobs::Output;
use kshot_kernels::cuda::{Graph, Stream};
use kshot_learn::{Noise, Pending, Seeded};
use parking_lot::{Mutex, RwLock};
use tch::{Device, Tensor};

use crate::block::Inputs;

/// With more shapes than this, a lane forgets them all and starts again.
const MOST_SHAPES: usize = 32;

/// Loading code and freeing memory make a GPU wait, which would spoil a recording on another thread.
static RECORDING: RwLock<()> = RwLock::new(());

pub struct Lane {
    device: Device,
    stream: Stream,
    /// No recording yet, for those seen once.
    shapes: HashMap<Vec<u8>, Option<Recording>>,
    last_shape: Option<Vec<u8>>,
}

struct Recording {
    inputs: Inputs,
    draws: Draws,
    output: Pending<Output>,
    graph: Graph,
}

/// The draws that a method has asked for, by name and count.
#[derive(Clone, Default)]
struct Draws(Arc<Mutex<HashMap<(String, usize), Tensor>>>);

/// Noise that is drawn on the CPU, and copied to the GPU only the first time that it is asked for.
struct Uploaded {
    seeded: Seeded,
    draws: Draws,
    device: Device,
}

impl Noise for Uploaded {
    fn uniform(&self, name: &str, count: usize) -> Tensor {
        let draw = || self.seeded.uniform(name, count).to_device(self.device);
        // A new tensor, since a method may change it in place.
        &*self.draws.0.lock().entry((name.to_owned(), count)).or_insert_with(draw) * 1
    }
}

impl Lane {
    pub fn new(gpu: usize) -> Self {
        Self { device: Device::Cuda(gpu), stream: Stream::new(gpu), shapes: HashMap::new(), last_shape: None }
    }

    /// This thread's work goes here from now on.
    pub fn enter(&mut self) {
        self.last_shape = None;
        self.stream.enter();
    }

    pub fn last_shape(&self) -> Option<Vec<u8>> {
        self.last_shape.clone()
    }

    /// Calls with the same `shape` must do the same with inputs of the same sizes. With no shape, nothing is recorded.
    pub fn compute(
        &mut self,
        shape: Option<Vec<u8>>,
        (inputs, seeded): (&Inputs, Seeded),
        work: impl Fn(&Inputs, Box<dyn Noise>) -> Pending<Output>,
    ) -> Output {
        self.last_shape.clone_from(&shape);
        if let Some(Some(recording)) = shape.as_ref().and_then(|shape| self.shapes.get_mut(shape)) {
            return recording.replay(inputs, &seeded);
        }

        let (device, draws) = (self.device, Draws::default());
        let own = |input: &Tensor| input.to_device_(device, input.kind(), false, true);
        let inputs: Inputs = inputs.iter().map(|(&name, input)| (name, own(input))).collect();
        let work = || work(&inputs, Box::new(Uploaded { seeded: seeded.clone(), draws: draws.clone(), device }));
        let running = RECORDING.read();
        let result = work().read();
        drop(running);

        let Some(shape) = shape else { return result };
        if self.shapes.len() >= MOST_SHAPES {
            self.forget();
        }
        if self.shapes.insert(shape.clone(), None).is_some() {
            let _alone = RECORDING.write();
            let sibling = self.shapes.values().flatten().next().map(|recording| &recording.graph);
            let (graph, output) = Graph::record(sibling, work);
            self.shapes.insert(shape, Some(Recording { inputs, draws, output, graph }));
        }
        result
    }

    pub fn forget(&mut self) {
        let _alone = RECORDING.write();
        self.shapes.clear();
    }
}

impl Recording {
    fn replay(&mut self, inputs: &Inputs, seeded: &Seeded) -> Output {
        self.inputs.iter_mut().for_each(|(name, own)| own.copy_(&inputs[name]));
        self.draws.0.lock().iter_mut().for_each(|((name, count), own)| own.copy_(&seeded.uniform(name, *count)));
        self.graph.replay();
        self.output.read()
    }
}
