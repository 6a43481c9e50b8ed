//! Line charts as SVG, with a band about each line.

use kshot_data::picture::escaped;

/// The left, right, top and bottom of the axes.
const FRAME: [f64; 4] = [60.0, 620.0, 40.0, 350.0];
pub const COLOURS: [&str; 2] = ["#0072b2", "#d55e00"];

pub struct Chart<'a> {
    pub title: &'a str,
    /// What runs across.
    pub across: &'a str,
    /// Follows each number of the other axis.
    pub unit: &'a str,
    /// That axis covers the bands, as far as they are within these bounds.
    pub bounds: [f64; 2],
    /// At most two, each with its name. A point is a place across, a value, and half the width of its band.
    pub lines: &'a [(&'a str, Vec<[f64; 3]>)],
    pub dots: &'a [[f64; 2]],
}

/// Round numbers that are no closer than `finest`, from at most `least` to at least `most`.
fn ticks(least: f64, most: f64, finest: f64) -> Vec<f64> {
    let rough = ((most - least) / 10.0).max(finest);
    let unit = libm::pow(10.0, libm::log10(rough).floor());
    let step = [1.0, 2.0, 5.0].map(|size| size * unit).into_iter().find(|&step| step >= rough).unwrap_or(10.0 * unit);
    let first = (least / step).floor() as i64;
    (first..=((most / step).ceil() as i64).max(first + 1))
        .map(|count| (count as f64 * step * 1e6).round() / 1e6)
        .collect()
}

impl Chart<'_> {
    pub fn svg(&self) -> String {
        let ([left, right, top, bottom], [lowest, highest]) = (FRAME, self.bounds);
        let ticks = |finest, of: &dyn Fn(&[f64; 3]) -> [f64; 2]| {
            let values = || self.lines.iter().flat_map(|line| &line.1).flat_map(of);
            ticks(values().reduce(f64::min).unwrap_or(0.0), values().reduce(f64::max).unwrap_or(0.0), finest)
        };
        let held = |value: f64| value.max(lowest).min(highest);
        let (across, up) = (
            ticks(1.0, &|point| [point[0]; 2]),
            ticks(0.01, &|&[_, value, half]| [value - half, value + half].map(held)),
        );
        let share = |ticks: &[f64], value: f64| (value - ticks[0]) / (ticks[ticks.len() - 1] - ticks[0]);
        let x = |place| left + (right - left) * share(&across, place);
        let y = |value| bottom - (bottom - top) * share(&up, held(value));
        let text = |x: f64, y: f64, style: &str, words: &str| {
            format!("<text x='{x:.1}' y='{y:.1}' {style}>{}</text>", escaped(words))
        };

        let mut parts = vec!["<rect width='100%' height='100%' fill='white'/>".to_owned()];
        for &tick in &up {
            let y = bottom - (bottom - top) * share(&up, tick);
            parts.push(format!("<path d='M{left} {y:.1}H{right}' stroke='#ddd'/>"));
            parts.push(text(left - 8.0, y + 4.0, "text-anchor='end'", &format!("{tick}{}", self.unit)));
        }
        parts
            .extend(across.iter().map(|&tick| text(x(tick), bottom + 18.0, "text-anchor='middle'", &tick.to_string())));
        parts.push(text(left.midpoint(right), bottom + 40.0, "text-anchor='middle'", self.across));
        parts.push(text(left, 24.0, "", self.title));
        for (side, ((name, points), colour)) in self.lines.iter().zip(COLOURS).enumerate() {
            let along = |offset: f64| {
                points
                    .iter()
                    .map(move |&[place, value, half]| format!("{:.1},{:.1} ", x(place), y(value + offset * half)))
            };
            let (line, band): (String, String) = (along(0.0).collect(), along(1.0).chain(along(-1.0).rev()).collect());
            parts.push(format!("<polygon points='{band}' fill='{colour}' opacity='0.15'/>"));
            parts.push(format!("<polyline points='{line}' fill='none' stroke='{colour}' stroke-width='2'/>"));
            let end = right - 70.0 * (self.lines.len() - 1 - side) as f64;
            parts.push(text(end, 24.0, &format!("text-anchor='end' fill='{colour}'"), name));
        }
        parts.extend(
            self.dots
                .iter()
                .map(|&[place, value]| format!("<circle cx='{:.1}' cy='{:.1}' r='4'/>", x(place), y(value))),
        );
        let head =
            "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 640 400' font-family='sans-serif' font-size='13'>";
        format!("{head}\n{}\n</svg>\n", parts.join("\n"))
    }

    /// Of accuracies in percent.
    pub fn of_accuracy(across: &str, lines: &[(&str, Vec<[f64; 3]>)]) -> String {
        Chart { title: "accuracy, with its 95% interval", across, unit: "%", bounds: [0.0, 100.0], lines, dots: &[] }
            .svg()
    }
}
