//! Methods that read the support set as a set: no answer depends on its order.

pub mod egnn;
pub mod statistician;
pub mod transformer;
