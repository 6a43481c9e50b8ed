//! MAT-files of level 5, which MATLAB writes as `-v6` and `-v7`: numeric arrays, and text in character or cell arrays.

use bytes::Bytes;
use flate2::bufread::ZlibDecoder;

use super::{
    Cause,
    array::{Array, Element, Sort},
    array_files::Arrays,
    expand, too_large,
};

const HEADER_BYTES: usize = 128;
const MATRIX: u32 = 14;
const COMPRESSED: u32 = 15;
const UTF8: u32 = 16;
const COMPLEX: u32 = 0x800;

/// A series of tagged elements.
struct Elements {
    rest: Bytes,
    big_endian: bool,
}

/// A matrix, up to its values.
struct Matrix {
    flags: u32,
    shape: Vec<usize>,
    name: String,
    body: Elements,
}

/// Its compressed parts may fill `room` bytes.
pub fn read(file: Bytes, mut room: u64) -> Result<Arrays, Cause> {
    let big_endian = match file.get(124..HEADER_BYTES) {
        Some(b"\0\x01IM") => false,
        Some(b"\x01\0MI") => true,
        _ => return Err("it is no MAT-file of version 5 to 7; in MATLAB, save it with `-v7`".into()),
    };
    let (mut elements, mut arrays) = (Elements { rest: file.slice(HEADER_BYTES..), big_endian }, Arrays::new());
    while !elements.rest.is_empty() {
        let (mut kind, mut bytes) = elements.next()?;
        if kind == COMPRESSED {
            let rest = Bytes::from(expand(|| Ok(ZlibDecoder::new(&bytes[..])), room)?);
            room -= rest.len() as u64;
            (kind, bytes) = Elements { rest, big_endian }.next()?;
        }
        if kind == MATRIX && !bytes.is_empty() {
            let matrix = Matrix::new(Elements { rest: bytes, big_endian })?;
            arrays.push((matrix.name.clone(), matrix.into_array(&mut room)));
        }
    }
    Ok(arrays)
}

impl Elements {
    /// The type and the bytes of the next.
    fn next(&mut self) -> Result<(u32, Bytes), Cause> {
        let word = |at: usize| {
            let bytes = *self.rest.get(at..).and_then(<[u8]>::first_chunk).ok_or("it is cut short")?;
            Ok::<_, Cause>(if self.big_endian { u32::from_be_bytes(bytes) } else { u32::from_le_bytes(bytes) })
        };
        let (kind, start, size) = match word(0)? {
            kind @ ..=0xffff => (kind, 8, word(4)? as usize),
            // A small element has its size and its type in one word.
            both => (both & 0xffff, 4, (both >> 16) as usize),
        };
        let bytes = self.rest.slice_ref(self.rest.get(start..start + size).ok_or("it is cut short")?);
        let end = if kind == COMPRESSED { start + size } else { (start + size).next_multiple_of(8) };
        self.rest = self.rest.slice(end.min(self.rest.len())..);
        Ok((kind, bytes))
    }

    /// With no `shape`, a list of whatever length it has.
    fn array(&self, (kind, bytes): (u32, Bytes), shape: Option<&[usize]>) -> Result<Array, Cause> {
        let (sort, size) = match kind {
            1 => (Sort::Signed, 1),
            2 | UTF8 => (Sort::Unsigned, 1),
            3 => (Sort::Signed, 2),
            4 | 17 => (Sort::Unsigned, 2),
            5 => (Sort::Signed, 4),
            6 | 18 => (Sort::Unsigned, 4),
            7 => (Sort::Float, 4),
            9 => (Sort::Float, 8),
            12 => (Sort::Signed, 8),
            13 => (Sort::Unsigned, 8),
            _ => return Err(format!("it has an element of the unknown type {kind}").into()),
        };
        let (element, list) =
            (Element { sort, bytes: size, big_endian: self.big_endian && size > 1 }, [bytes.len() / size]);
        Array::new(bytes, element, shape.unwrap_or(&list), true)
    }

    fn next_list(&mut self) -> Result<Array, Cause> {
        self.next().and_then(|element| self.array(element, None))
    }
}

impl Matrix {
    fn new(mut body: Elements) -> Result<Self, Cause> {
        const MOST_AXES: usize = 32;
        let flags = body.next_list()?.numbers().next().unwrap_or(0.0) as u32;
        // MATLAB's objects, such as its strings and tables, have a name where others have a shape.
        let shape = if flags & 0xff == 17 {
            Vec::new()
        } else {
            body.next_list()?.numbers().take(MOST_AXES).map(|side| side as usize).collect()
        };
        Ok(Self { flags, shape, name: String::from_utf8_lossy(&body.next()?.1).into_owned(), body })
    }

    fn into_array(mut self, room: &mut u64) -> Result<Array, Cause> {
        let texts = match self.flags & 0xff {
            6..=15 if self.flags & COMPLEX == 0 => {
                return self.body.next().and_then(|values| self.body.array(values, Some(&self.shape)));
            }
            1 => self.cells()?,
            _ => self.lines()?,
        };
        let bytes = texts.iter().map(String::len).max().unwrap_or(0).max(1);
        *room = room.checked_sub(bytes as u64 * texts.len() as u64).ok_or_else(|| too_large(*room))?;
        let padded = texts.iter().flat_map(|text| text.bytes().chain(std::iter::repeat(0)).take(bytes));
        Array::new(padded.collect(), Element::little(Sort::Utf8, bytes), &[texts.len()], false)
    }

    fn cells(mut self) -> Result<Vec<String>, Cause> {
        let mut texts = Vec::new();
        while !self.body.rest.is_empty() {
            let cell = Self::new(Elements { rest: self.body.next()?.1, big_endian: self.body.big_endian })?;
            texts.push(cell.lines()?.concat());
        }
        Ok(texts)
    }

    /// The rows of a character array, which are padded with spaces.
    fn lines(mut self) -> Result<Vec<String>, Cause> {
        if self.flags & 0xff != 4 {
            return Err("it is neither a full real array nor text; convert it with `full` or `cellstr`".into());
        }
        let letters: Vec<_> = match self.body.next()? {
            (UTF8, bytes) => String::from_utf8_lossy(&bytes).chars().collect(),
            other => self
                .body
                .array(other, None)?
                .numbers()
                .map(|code| char::from_u32(code as u32).unwrap_or('\u{fffd}'))
                .collect(),
        };
        let rows = self.shape.first().map_or(0, |&rows| rows.min(letters.len()));
        Ok((0..rows).map(|row| String::from_iter(letters[row..].iter().step_by(rows)).trim_end().to_owned()).collect())
    }
}
