//! Word vectors in the text form of GloVe and word2vec: on each line a word, and then its numbers.

use std::{
    collections::HashMap,
    io::{BufRead, BufReader, Read},
    path::Path,
};

use super::{Cause, text::decode, too_large, tree::composed};
use crate::DataError;

const MAX_LINE_BYTES: u64 = 1 << 20;

/// The vector of each of the `names`: that of the whole name, or else the mean of those of its words. The file is
/// streamed, so its size does not matter.
pub fn read(path: &Path, names: &[String]) -> Result<Vec<Vec<f32>>, DataError> {
    let words = |name: &str| -> Vec<String> {
        // As in `004.Groove_billed_Ani`, a number is no word.
        let parts = name.split(|letter: char| !letter.is_alphanumeric());
        parts.filter(|word| word.chars().any(char::is_alphabetic)).map(str::to_lowercase).collect()
    };
    let spellings = |name: &String| [vec![name.to_lowercase()], vec![words(name).join("_")], words(name)];
    let mut found: HashMap<_, _> = names.iter().flat_map(spellings).flatten().map(|word| (word, None)).collect();
    find(path, &mut found).map_err(|cause| DataError::unreadable_for(path, cause))?;

    let vector = |name: &String| {
        let mean = |words: Vec<String>| {
            let vectors: Vec<&Vec<f32>> = words.iter().map(|word| found[word].as_ref()).collect::<Option<_>>()?;
            let column = |at| vectors.iter().map(|vector| vector[at]).sum::<f32>() / vectors.len() as f32;
            Some((0..vectors.first()?.len()).map(column).collect())
        };
        spellings(name).into_iter().find_map(mean).ok_or_else(|| {
            let missing = words(name).into_iter().find(|word| found[word].is_none()).unwrap_or(name.clone());
            DataError::unreadable(path, format!("it has no vector for {missing:?}, which the class {name:?} needs"))
        })
    };
    names.iter().map(vector).collect()
}

/// Of words that differ only in case, the first counts, which is the commonest.
fn find(path: &Path, wanted: &mut HashMap<String, Option<Vec<f32>>>) -> Result<(), Cause> {
    let (reader, limit) = super::open(path)?;
    let (mut reader, mut line, mut width) = (BufReader::new(reader.take(limit + 1)), Vec::new(), None);
    for number in 1_u64.. {
        line.clear();
        match (&mut reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? as u64 {
            0 => break,
            MAX_LINE_BYTES => return Err(format!("line {number} is longer than 1 MiB").into()),
            _ => {}
        }
        let text = decode(&line).map_err(|_| format!("line {number} is not UTF-8 text; save the vectors as text"))?;
        let mut cells = text.split_ascii_whitespace();
        let slot = cells.next().and_then(|word| wanted.get_mut(&composed(&word.to_lowercase())));
        let Some(slot) = slot.filter(|slot| slot.is_none()) else { continue };
        // word2vec starts with its two counts, and a few of GloVe's words have spaces in them.
        let is_header = number == 1 && cells.clone().count() == 1;
        if is_header
            || cells
                .clone()
                .next()
                .is_some_and(|cell| cell.starts_with(char::is_alphabetic) && cell.parse::<f32>().is_err())
        {
            continue;
        }
        let numbers: Option<Vec<f32>> =
            cells.map(|cell| cell.parse().ok().filter(|value: &f32| value.is_finite())).collect();
        let numbers = numbers.filter(|numbers| !numbers.is_empty());
        let numbers = numbers.ok_or_else(|| format!("line {number} must be a word and then finite numbers"))?;
        if *width.get_or_insert(numbers.len()) != numbers.len() {
            return Err(
                format!("line {number} has {} numbers, and an earlier one has another count", numbers.len()).into()
            );
        }
        *slot = Some(numbers);
    }
    if reader.into_inner().limit() == 0 { Err(too_large(limit)) } else { Ok(()) }
}
