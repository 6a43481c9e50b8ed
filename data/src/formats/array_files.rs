//! Files of named arrays: NumPy's, safetensors, IDX and MATLAB's.

use std::io::Cursor;

use bytes::Bytes;
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};
use safetensors::{Dtype, SafeTensors};

use super::{
    Cause, Format, MAX_TABLE_BYTES,
    array::{Array, Element, Sort},
    matlab, most_expanded, read_at_most, too_large,
};

/// Each array by its name, or why that one cannot be read.
pub type Arrays = Vec<(String, Result<Array, Cause>)>;

pub fn read(format: Format, file: Bytes) -> Result<Arrays, Cause> {
    let room = most_expanded(file.len() as u64).min(MAX_TABLE_BYTES);
    match format {
        Format::Npy => Ok(vec![(String::new(), Ok(npy(file)?))]),
        Format::Npz => npz(file, room),
        Format::Safetensors => safetensors(file),
        Format::Matlab => matlab::read(file, room),
        _ => Ok(vec![(String::new(), Ok(idx(file)?))]),
    }
}

fn npy(file: Bytes) -> Result<Array, Cause> {
    // The library allocates as long a header as the file claims, which from version 2 on may be gigabytes.
    if matches!(file[..], [_, _, _, _, _, _, 2..=255, _, _, _, high, higher, ..] if high > 0 || higher > 0) {
        return Err("its header is longer than 64 KiB".into());
    }
    let mut rest = &file[..];
    let header = NpyHeader::from_reader(&mut rest)?;
    let DType::Plain(kind) = header.dtype() else {
        return Err("it is an array of records; save its fields apart".into());
    };
    let sort = match kind.type_char() {
        TypeChar::Bool | TypeChar::Uint => Sort::Unsigned,
        TypeChar::Int => Sort::Signed,
        TypeChar::Float => Sort::Float,
        TypeChar::ByteStr => Sort::Utf8,
        TypeChar::UnicodeStr => Sort::Utf32,
        TypeChar::Object => return Err("it holds pickled objects, which are never loaded; use `.astype(str)`".into()),
        _ => return Err(format!("its type {kind} is neither numbers nor text").into()),
    };
    let element =
        Element { sort, bytes: kind.num_bytes().unwrap_or(0), big_endian: kind.endianness() == Endianness::Big };
    let shape: Vec<_> = header.shape().iter().map(|&side| side as usize).collect();
    Array::new(file.slice_ref(rest), element, &shape, header.order() == Order::Fortran)
}

fn npz(file: Bytes, mut room: u64) -> Result<Arrays, Cause> {
    let mut archive = zip::ZipArchive::new(Cursor::new(file))?;
    let count = archive.len();
    let read = |index| {
        let entry = archive.by_index(index)?;
        let name = entry.name()?.trim_end_matches(".npy").to_owned();
        let size = Some(entry.size()).filter(|&size| size <= room).ok_or_else(|| too_large(room))?;
        let bytes = read_at_most(entry, size)?;
        room -= bytes.len() as u64;
        Ok((name, npy(bytes.into())))
    };
    (0..count).map(read).collect()
}

fn safetensors(file: Bytes) -> Result<Arrays, Cause> {
    let array = |view: safetensors::tensor::TensorView| {
        let sort = match view.dtype() {
            Dtype::BOOL | Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => Sort::Unsigned,
            Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => Sort::Signed,
            Dtype::F16 | Dtype::F32 | Dtype::F64 => Sort::Float,
            Dtype::BF16 => Sort::BrainFloat,
            other => return Err(format!("kshot cannot read the type {other}").into()),
        };
        Array::new(file.slice_ref(view.data()), Element::little(sort, view.dtype().bitsize() / 8), view.shape(), false)
    };
    let mut tensors = SafeTensors::deserialize(&file)?.tensors();
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(tensors.into_iter().map(|(name, view)| (name, array(view))).collect())
}

/// The format of MNIST.
fn idx(file: Bytes) -> Result<Array, Cause> {
    let (sort, bytes, axes) = match file[..] {
        [0, 0, 0x08, axes, ..] => (Sort::Unsigned, 1, axes),
        [0, 0, 0x09, axes, ..] => (Sort::Signed, 1, axes),
        [0, 0, 0x0b, axes, ..] => (Sort::Signed, 2, axes),
        [0, 0, 0x0c, axes, ..] => (Sort::Signed, 4, axes),
        [0, 0, 0x0d, axes, ..] => (Sort::Float, 4, axes),
        [0, 0, 0x0e, axes, ..] => (Sort::Float, 8, axes),
        _ => return Err("it does not start as an IDX file does".into()),
    };
    let start = 4 + 4 * usize::from(axes);
    let sides = file.get(4..start).ok_or("it ends within its header")?.as_chunks().0.iter();
    let shape: Vec<_> = sides.map(|&side| u32::from_be_bytes(side) as usize).collect();
    Array::new(file.slice(start..), Element { sort, bytes, big_endian: bytes > 1 }, &shape, false)
}
