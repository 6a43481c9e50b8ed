//! How messages read in errors and on a terminal.

use std::fmt::{Display, Formatter, Result};

use crate::v1::{Failure, Score, SkippedUpdate, Sparsity};

impl Display for Sparsity {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "{:.1}% of the {} are pruned", 100.0 * self.share, if self.of_weights { "weights" } else { "units" })
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

impl Display for Score {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self.squared_error {
            Some(error) => write!(f, "squared error {error:.3} ± {:.3}", self.ci95),
            None => write!(f, "{:.2}% ± {:.2}", 100.0 * self.accuracy(), 100.0 * self.ci95),
        }
    }
}

impl Display for SkippedUpdate {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "skipped update {}, because ", self.update)?;
        match self.episodes.as_slice() {
            [] => write!(f, "the squared norm of its gradient is not finite"),
            [only] => write!(f, "the gradient of training episode {only} is not finite"),
            [first, rest @ ..] => {
                write!(f, "the gradients of training episode {first} and {} more are not finite", rest.len())
            }
        }
    }
}
