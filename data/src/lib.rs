//! Data sets, class splits and episode sampling.
//!
//! A [`Catalog`] lists a source's classes without decoding an image, so a job that cannot work is refused at once.
//! Packing it gives a [`Pack`] of decoded pixels, and a [`Sampler`] draws episodes as indices into that pack.

pub mod augment;
mod catalog;
mod decode;
mod disk_cache;
pub mod download;
mod error;
pub mod formats;
mod pack;
pub mod picture;
mod pool;
mod rng;
mod sampler;
pub mod sources;
mod split;
mod spool;
mod survey;

pub use catalog::{Catalog, Class};
pub use decode::Preprocessing;
pub use disk_cache::DiskCache;
pub use error::DataError;
pub use pack::{Pack, PackView, PackWriter};
pub use pool::{Pool, refuse_misspellings};
pub use rng::Rng;
pub use sampler::{Batches, Draw, EpisodeShape, Sampler};
pub use split::{Split, Splits};
pub use spool::{Spool, Spooled};
pub use survey::Survey;
