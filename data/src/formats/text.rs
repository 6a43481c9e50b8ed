//! Tables as text, as programs write them and as spreadsheets save them.

use std::borrow::Cow;

use csv::StringRecord;

use super::{
    Cause,
    table::{Role, Table, roles},
};

/// The layout is read off this many rows, of which this many may be titles.
const SAMPLE_ROWS: usize = 1000;
const MOST_TITLES: usize = 10;

/// A row that is not blank, without its trailing blank cells.
#[derive(Clone)]
struct Row {
    line: u64,
    cells: StringRecord,
    /// With those.
    width: usize,
}

pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, Cause> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text),
        _ => Err("it is not UTF-8 text, nor of another format that kshot reads; save a table as \"CSV UTF-8\"".into()),
    }
}

/// `label` names the labels' column. It stops after `most_rows`.
pub fn read(bytes: &[u8], label: Option<&str>, most_rows: usize) -> Result<Table, Cause> {
    let text = decode(bytes)?;
    let separator = separator(&text);
    let sample: Vec<_> = rows(&text, separator).take(SAMPLE_ROWS).collect();
    let (titles, header) = find_header(&sample);
    let (skipped, first) = (titles + usize::from(header), sample.get(titles).ok_or("it is empty")?);
    if let Some(title) = sample[..titles].first() {
        tracing::warn!("taking what comes before line {} for a title: {:?}", first.line, &title.cells[0]);
    }

    let name = |(cell, number): (&str, usize)| if header { cell.to_owned() } else { format!("column {number}") };
    let names: Vec<_> = first.cells.iter().zip(1..).map(name).collect();
    let mut roles = roles(&names, label)?;
    if !roles.contains(&Some(Role::Label)) {
        guess_roles(&sample[skipped..], header, &mut roles);
    }
    let (mut table, mut marks) = (Table { named: header, ..Table::new(&names, &roles) }, Marks::default());
    for Row { line, cells, .. } in rows(&text, separator).skip(skipped).take(most_rows) {
        if cells.len() > names.len() {
            return Err(
                format!("line {line} has {} cells, and line {} has {}", cells.len(), first.line, names.len()).into()
            );
        }
        for ((cell, name), role) in cells.iter().chain(std::iter::repeat("")).zip(&names).zip(&roles) {
            match role {
                Some(Role::File) if cell.is_empty() => {
                    return Err(format!("line {line} has nothing under {name:?}").into());
                }
                Some(role) => table.push_text(*role, cell.to_owned()),
                None => {
                    table.push_number(marks.parse(cell, line), || format!("line {line} has {cell:?} under {name:?}"))
                }
            }
        }
        table.rows += 1;
    }
    table.flaw = table.flaw.or(marks.doubt());
    Ok(table)
}

/// CSV in which no cell is a formula.
pub fn write<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut writer = csv::Writer::from_writer(Vec::new());
    rows.into_iter().for_each(|row| writer.write_record(row.map(inert)).expect("it writes to memory"));
    String::from_utf8(writer.into_inner().expect("it writes to memory")).expect("its cells are text")
}

/// The `cell` as [`write`] gives it, so that no spreadsheet runs it.
pub fn inert(cell: String) -> String {
    if cell.starts_with(['=', '+', '-', '@', '\t', '\r']) && cell.parse::<f64>().is_err() {
        format!("'{cell}")
    } else {
        cell
    }
}

/// That which cuts the most rows into equally many cells. A tie goes to the semicolon, beside which a comma marks decimals.
fn separator(text: &str) -> Option<u8> {
    let agreement = |separator| {
        let widths: Vec<_> = rows(text, Some(separator)).take(2 * MOST_TITLES + 1).map(|row| row.width).collect();
        let divided = || widths.iter().filter(|&&width| width > 1);
        let most = divided().map(|width| divided().filter(|other| *other == width).count()).max()?;
        (2 * most > widths.len() || widths.last() > Some(&1)).then_some((most, separator))
    };
    b",;\t".iter().copied().filter_map(agreement).max_by_key(|&(most, _)| most).map(|(_, separator)| separator)
}

/// With no `separator`, any run of white space is one.
fn rows(text: &str, separator: Option<u8>) -> Box<dyn Iterator<Item = Row> + '_> {
    let row = |line, cells: &mut dyn Iterator<Item = &str>| {
        let mut cells: Vec<_> = cells.map(str::trim).collect();
        let width = cells.len();
        cells.truncate(cells.iter().rposition(|cell| !cell.is_empty())? + 1);
        // NumPy writes its header as a comment.
        cells[0] = cells[0].strip_prefix("# ").unwrap_or(cells[0]);
        Some(Row { line, cells: cells.into(), width })
    };
    let Some(separator) = separator else {
        let lines = text
            .split_inclusive('\n')
            .zip(1..)
            .flat_map(|(line, number)| line.split('\r').map(move |line| (line, number)));
        return Box::new(
            lines.filter_map(move |(line, number)| row(number, &mut line.trim_start_matches("# ").split_whitespace())),
        );
    };
    let reader =
        csv::ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(text.as_bytes());
    // Valid text in memory, with rows of any length, leaves the reader nothing to fail on.
    let records = reader.into_records().flatten();
    Box::new(records.filter_map(move |record| {
        // A record's position is where the one before it ended, which may be some line ends earlier.
        let position = record.position()?;
        let between = text[position.byte() as usize..].bytes().take_while(|byte| b"\r\n".contains(byte));
        row(position.line() + between.filter(|&byte| byte == b'\n').count() as u64, &mut record.iter())
    }))
}

fn is_number(cell: &str) -> bool {
    cell.replace(',', ".").parse::<f64>().is_ok()
}

impl Row {
    fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }

    fn numbers(&self) -> impl Iterator<Item = &str> {
        self.cells.iter().filter(|cell| is_number(cell))
    }

    /// A class may itself be called "y" or "target", so a known name alone does not make a header.
    fn is_header(&self, next: &Self) -> bool {
        let has_known_name =
            self.cells.iter().any(|cell| matches!(Role::of(cell), Some((Role::Label | Role::File, _))));
        // pandas numbers the columns that have no names.
        let has_no_values = self.numbers().zip(0..).all(|(cell, number)| cell == number.to_string());
        let is_above_numbers = self.cells.len() == next.cells.len() && next.numbers().count() > 1;
        has_known_name && has_no_values || self.numbers().count() == 0 && is_above_numbers
    }
}

/// How many rows are titles, and whether the next is a header.
fn find_header(sample: &[Row]) -> (usize, bool) {
    let Some(last) = sample.last() else { return (0, false) };
    let is_lone = |row: &Row| row.filled() < last.filled().min(2);
    // Above a header, any short row is a title. With no header, only a lone piece of text is.
    let short = sample.iter().take(MOST_TITLES).take_while(|row| row.filled() < last.cells.len()).count();
    match (0..=short)
        .find(|&at| sample.get(at).is_some_and(|row| !is_lone(row) && row.is_header(sample.get(at + 1).unwrap_or(row))))
    {
        Some(header) => (header, true),
        None => (sample[..short].iter().take_while(|row| is_lone(row) && row.numbers().count() == 0).count(), false),
    }
}

/// The labels are in the first or the last column if that alone is text or, with no header, whole numbers.
fn guess_roles(sample: &[Row], header: bool, roles: &mut [Option<Role>]) {
    // A row may have no label.
    let all = |column: usize, test: &dyn Fn(&str) -> bool| {
        let mut cells =
            sample.iter().filter_map(|row| row.cells.get(column)).filter(|cell| !cell.is_empty()).peekable();
        cells.peek().is_some() && cells.all(test)
    };
    if !header && all(0, &super::tree::is_image) {
        roles[0] = Some(Role::File);
    }
    let ends: Vec<_> = [0, roles.len() - 1].into_iter().filter(|&column| roles[column].is_none()).collect();
    let is_whole = |cell: &str| !header && cell.parse::<f64>().is_ok_and(|value| value.fract() == 0.0);
    for test in [&(|cell: &str| !is_number(cell)) as &dyn Fn(&str) -> bool, &is_whole] {
        if let [column] = ends.iter().copied().filter(|&column| all(column, test)).collect::<Vec<_>>()[..] {
            return roles[column] = Some(Role::Label);
        }
    }
}

/// The first line with each way of writing a fraction.
#[derive(Default)]
struct Marks {
    point: Option<u64>,
    comma: Option<u64>,
    /// Such as `1,234`.
    either: Option<(u64, String)>,
}

impl Marks {
    fn parse(&mut self, cell: &str, line: u64) -> Option<f32> {
        let Some((whole, fraction)) = cell.split_once(',') else {
            self.point = self.point.or(cell.contains('.').then_some(line));
            return cell.parse().ok();
        };
        let digits = whole.trim_start_matches(['-', '+']);
        if fraction.len() == 3 && (1..=3).contains(&digits.len()) && !digits.starts_with('0') {
            self.either.get_or_insert_with(|| (line, cell.to_owned()));
        } else {
            self.comma.get_or_insert(line);
        }
        format!("{whole}.{fraction}").parse().ok()
    }

    fn doubt(self) -> Option<String> {
        let advice = "save the numbers with no thousands separator and one kind of decimal mark";
        match (self.point, self.comma, self.either) {
            (Some(point), Some(comma), _) => {
                Some(format!("line {point} has a point in a number, and line {comma} a comma; {advice}"))
            }
            (_, None, Some((line, cell))) => {
                Some(format!("{cell:?} on line {line} may be a fraction or over a thousand; {advice}"))
            }
            _ => None,
        }
    }
}
