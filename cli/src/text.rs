//! Tables for terminals, spreadsheets and papers. In each of them, users' names stay text.

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Style {
    Table,
    Csv,
    Latex,
}

impl Style {
    /// The first row is the header.
    pub fn render<const N: usize>(self, rows: &[[String; N]]) -> String {
        match self {
            Self::Table => table(rows),
            Self::Csv => kshot_data::formats::text::write(rows.iter().cloned()),
            Self::Latex => latex(rows),
        }
    }
}

/// Control characters are spelled out, so that none moves the cursor.
pub fn visible(text: &str) -> String {
    text.chars()
        .map(|letter| if letter.is_control() { letter.escape_default().collect() } else { letter.to_string() })
        .collect()
}

pub fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let rows: Vec<_> = rows.iter().map(|row| row.each_ref().map(|cell| visible(cell))).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line =
        |row: &[String; N]| row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>();
    rows.iter().map(|row| format!("{}\n", line(row).trim_end())).collect()
}

pub fn columns(rows: impl IntoIterator<Item = (&'static str, String)>) -> String {
    table(&rows.into_iter().map(|(label, text)| [label.to_owned(), text]).collect::<Vec<_>>())
}

fn latex<const N: usize>(rows: &[[String; N]]) -> String {
    let escape = |letter| match letter {
        '&' | '%' | '$' | '#' | '_' | '{' | '}' => format!("\\{letter}"),
        '\\' => "\\textbackslash{}".to_owned(),
        '~' => "\\textasciitilde{}".to_owned(),
        '^' => "\\textasciicircum{}".to_owned(),
        '<' | '>' | '|' => format!("${letter}$"),
        // After the end of a row, these would be its options.
        '[' | '*' => format!("{{{letter}}}"),
        '±' => "$\\pm$".to_owned(),
        _ => letter.to_string(),
    };
    let line = |row: &[String; N]| {
        row.each_ref().map(|cell| visible(cell).chars().map(escape).collect::<String>()).join(" & ") + " \\\\\n"
    };
    let (header, body) = (line(&rows[0]), rows[1..].iter().map(line).collect::<String>());
    format!("\\begin{{tabular}}{{l{}}}\n\\hline\n{header}\\hline\n{body}\\hline\n\\end{{tabular}}\n", "r".repeat(N - 1))
}

/// A fraction and half the width of its interval, in percent.
pub fn percent(value: f64, ci95: Option<f64>) -> String {
    format!("{:.2}{}", 100.0 * value, ci95.map(|ci95| format!(" ± {:.2}", 100.0 * ci95)).unwrap_or_default())
}
