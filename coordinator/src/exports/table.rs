//! `metrics.csv`, whose cells are numbers and fixed words and so need no quoting.

use std::fmt::Write;

use super::{MEASURES, Point};

pub fn header() -> String {
    format!("step,phase,{},time\n", MEASURES.join(","))
}

pub fn rows(points: &[Point]) -> Vec<u8> {
    let mut text = String::new();
    for Point { step, time, phase, values } in points {
        // They were measured in float32.
        let cells = values.map(|value| value.map(|value| (value as f32).to_string()).unwrap_or_default());
        writeln!(text, "{step},{phase},{},{time:.3}", cells.join(",")).expect("writing to a string cannot fail");
    }
    text.into_bytes()
}
