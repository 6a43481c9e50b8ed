//! TensorBoard's event files: TFRecords of its `Event` message, of which these are the fields that scalars need.

use prost::Message;

use super::{MEASURES, Point};

const PREFIX: &str = "events.out.tfevents.";
const SUFFIX: &str = ".kshot";

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Value>,
}

#[derive(Message)]
struct Value {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

pub fn is_own(name: &str) -> bool {
    name.starts_with(PREFIX) && name.ends_with(SUFFIX)
}

/// The name and the first record of a file that is begun at `time`.
pub fn start(time: f64) -> (String, Vec<u8>) {
    // Under version 2, a step that goes back discards nothing. A validation's does, since it runs beside training.
    let event = Event { wall_time: time, file_version: Some("brain.Event:2".to_owned()), ..Event::default() };
    (format!("{PREFIX}{time:.3}{SUFFIX}"), record(&event))
}

pub fn records(points: &[Point]) -> Vec<u8> {
    let event = |Point { step, time, phase, values }: &Point| {
        let value = |(name, value): (_, &Option<f64>)| {
            value.map(|value| Value { tag: format!("{phase}/{name}"), simple_value: Some(value as f32) })
        };
        let summary = Summary { values: MEASURES.into_iter().zip(values).filter_map(value).collect() };
        Event { wall_time: *time, step: *step as i64, file_version: None, summary: Some(summary) }
    };
    points.iter().flat_map(|point| record(&event(point))).collect()
}

fn record(event: &Event) -> Vec<u8> {
    let masked_sum = |bytes: &[u8]| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let data = event.encode_to_vec();
    let length = (data.len() as u64).to_le_bytes();
    [&length[..], &masked_sum(&length), &data, &masked_sum(&data)].concat()
}
