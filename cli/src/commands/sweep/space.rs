//! The settings that a sweep tries.

use kshot_data::Rng;
use kshot_proto::v1::Failure;

/// Varying these would change the validation episodes, and so make the scores incomparable.
const FIXED: [&str; 11] = [
    "seed",
    "episodes",
    "eval",
    "test_data",
    "more_data",
    "data.split",
    "data.seed",
    "data.path",
    "data.source",
    "data.rotations",
    "data.domain",
];

#[derive(Clone)]
pub struct Axis {
    key: String,
    values: Values,
}

#[derive(Clone)]
enum Values {
    Listed(Vec<String>),
    Whole(u64, u64),
    Real(f64, f64),
}

impl Axis {
    /// `KEY=A,B,C`, `KEY=[A, B]` or `KEY=LOW..HIGH`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (key, values) = text
            .split_once('=')
            .map(|(key, values)| (key.trim(), values.trim()))
            .ok_or("it must be KEY=A,B,C or KEY=LOW..HIGH")?;
        let within = |inner: &str, outer: &str| format!("{inner}.").starts_with(&format!("{outer}."));
        if FIXED.iter().any(|fixed| within(key, fixed) || within(fixed, key)) {
            return Err(format!("`{key}` would change the validation episodes; fix it with --set, or use --seeds"));
        }
        let (low, high) = values.split_once("..").unwrap_or_default();
        let values = match (
            low.parse().and_then(|low| Ok((low, high.parse()?))),
            low.parse().and_then(|low| Ok((low, high.parse()?))),
            values.parse(),
        ) {
            (Ok((low, high)), ..) if low < high && high < u32::MAX.into() => Values::Whole(low, high),
            (_, Ok((low, high)), _) if low < high => Values::Real(low, high),
            (_, Ok(_), _) => return Err("a range must go from low to high".to_owned()),
            (.., Ok(toml::Value::Array(values))) => Values::Listed(values.iter().map(toml::Value::to_string).collect()),
            _ => Values::Listed(values.split(',').map(|value| value.trim().to_owned()).collect()),
        };
        match values {
            Values::Listed(values) if values.is_empty() => Err("it has no values".to_owned()),
            values => Ok(Self { key: key.to_owned(), values }),
        }
    }

    fn draw(&self, rng: &mut Rng) -> String {
        let fraction = f64::from(rng.fraction());
        let value = match self.values {
            Values::Listed(ref values) => values[rng.below(values.len())].clone(),
            Values::Whole(low, high) => (low + rng.below((high - low + 1) as usize) as u64).to_string(),
            // Rates and penalties matter by their order of magnitude.
            Values::Real(low, high) if low > 0.0 => format!("{:.2e}", low * (high / low).powf(fraction)),
            Values::Real(low, high) => format!("{:.2e}", low + fraction * (high - low)),
        };
        format!("{}={value}", self.key)
    }
}

/// Each setting as assignments: the whole grid, or up to that many `random` draws. More than `most` are refused.
pub fn settings(axes: &[Axis], random: Option<usize>, most: usize) -> Result<Vec<Vec<String>>, Failure> {
    let too_many = || Failure::bad_input(format!("a sweep with these seeds may have at most {most} settings"));
    let mut settings = vec![Vec::new()];
    if let Some(count) = random {
        if count > most {
            return Err(too_many());
        }
        settings = (0..count as u64)
            .map(|number| axes.iter().map(|axis| axis.draw(&mut Rng::new(0, &axis.key, number))).collect())
            .collect();
    }
    for Axis { key, values } in axes.iter().filter(|_| random.is_none()) {
        let Values::Listed(values) = values else {
            return Err(Failure::bad_input(format!("`{key}` has a range, which needs `--random N`")));
        };
        if settings.len() * values.len() > most {
            return Err(too_many());
        }
        settings = settings
            .iter()
            .flat_map(|setting| {
                values.iter().map(move |value| [setting.clone(), vec![format!("{key}={value}")]].concat())
            })
            .collect();
    }
    let mut seen = std::collections::HashSet::new();
    settings.retain(|setting| seen.insert(setting.clone()));
    Ok(settings)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn of(axes: &[&str], random: Option<usize>) -> Vec<String> {
        let axes: Vec<_> = axes.iter().map(|axis| Axis::parse(axis).unwrap()).collect();
        settings(&axes, random, 100).unwrap().into_iter().map(|setting| setting.join(" ")).collect()
    }

    #[test]
    fn a_grid_has_every_combination_once() {
        assert_eq!(
            of(&["a=1, 2,1", "b=[{x=1}, 'p,q']"], None),
            ["a=1 b={ x = 1 }", "a=1 b=\"p,q\"", "a=2 b={ x = 1 }", "a=2 b=\"p,q\""]
        );
        assert!(["eval.episodes=1,2", "data=[{}]", "a=2..1", "a=[]"].iter().all(|axis| Axis::parse(axis).is_err()));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn draws_stay_in_their_range(low in -5..5_i32, width in 1..1000_i32, scale in prop_oneof![Just(""), Just("e-3")]) {
            let [low, high] = [low, low + width].map(|end| format!("{end}{scale}"));
            for setting in of(&[&format!("a={low}..{high}")], Some(20)) {
                prop_assert!((low.parse::<f64>()?..=high.parse::<f64>()? * 1.005).contains(&setting[2..].parse::<f64>()?), "{setting}");
            }
        }

        #[test]
        fn no_text_crashes_it(text in "[a=.,0-9e\\[\\]{}' -]{0,16}") {
            prop_assert!(Axis::parse(&text).is_err() || !of(&[&text], Some(3)).is_empty());
        }
    }
}
