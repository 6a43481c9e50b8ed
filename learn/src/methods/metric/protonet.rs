//! Prototypical networks (Snell, Swersky and Zemel 2017), and their soft k-means form (Ren et al. 2018).
//!
//! A class is the mean of its embedded support images, and a query belongs to the nearest mean. Unlabelled images are
//! classified in the same way, and then join the means in proportion to their probabilities.

use kshot_proto::v1;
use tch::Tensor;

use super::{Encoder, class_means, closeness};
use crate::{
    Episodes,
    methods::{Method, Phase, Prediction},
    parameters::Parameters,
};

pub struct ProtoNet {
    pub options: v1::ProtoNet,
    pub encoder: Encoder,
}

impl Method for ProtoNet {
    fn predict(&self, p: &Parameters, episodes: &Episodes, phase: Phase) -> Prediction {
        let (maps, measured) = self.encoder.maps(p, episodes, phase);
        let features = self.encoder.backbone.read_out(&maps);
        let (support, query) = episodes.separate(&features);
        let members = episodes.support.members(episodes.ways);
        let mut prototypes = class_means(&support, &members);

        if let Some(count) = episodes.unlabelled.as_ref().map(|images| images.size()[1]) {
            let unlabelled = features.narrow(1, -count, count);
            let rows = Tensor::cat(&[&support, &unlabelled], 1);
            for _ in 0..self.options.refinements() {
                let guesses = closeness(&unlabelled, &prototypes).softmax(2, None);
                prototypes = class_means(&rows, &Tensor::cat(&[&members, &guesses], 1));
            }
        }
        Prediction::of(closeness(&query, &prototypes), episodes, measured)
    }
}
