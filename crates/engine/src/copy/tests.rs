use albireo_sql::{CopyFormat, CopyHeader, CsvFormat};
use albireo_types::{Result, SqlState, text};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::{Fields, LineWriter, Lines};

type Rows = Vec<Vec<Option<String>>>;

const PIECES: [&str; 16] = [
    "a", "é", ",", "\t", "\"", "\\", "\n", "\r", "\r\n", ".", "N", "x", "4", " ", "\\.", "\x01",
];

fn text_format() -> CopyFormat {
    CopyFormat {
        delimiter: b'\t',
        null: "\\N".to_owned(),
        header: CopyHeader::Absent,
        csv: None,
    }
}

fn csv_format(escape: u8) -> CopyFormat {
    CopyFormat {
        delimiter: b',',
        null: String::new(),
        header: CopyHeader::Absent,
        csv: Some(CsvFormat {
            quote: b'"',
            escape,
            force_quote: Vec::new(),
            force_not_null: Vec::new(),
            force_null: Vec::new(),
        }),
    }
}

fn read(data: &[u8], format: &CopyFormat, message_bytes: usize) -> Result<Rows> {
    let mut messages = data.chunks(message_bytes);
    let mut source =
        |out: &mut Vec<u8>| Ok(messages.next().map(|message| out.extend(message)).is_some());
    let mut lines = Lines::new(format);
    let mut rows = Rows::new();
    while let Some((_, line)) = lines.next(&mut source)? {
        let mut fields = Fields::new(text::utf8(line)?, format);
        let mut row = Vec::new();
        while let Some(field) = fields.next(row.len(), &mut Vec::new())? {
            row.push(field.map(str::to_owned));
        }
        rows.push(row);
    }
    Ok(rows)
}

fn random_text(random: &mut SmallRng, most: usize) -> String {
    let length = random.random_range(0..most);
    (0..length)
        .map(|_| *PIECES.choose(random).unwrap())
        .collect()
}

#[test]
fn what_is_written_reads_back_however_it_is_cut() {
    let random = &mut SmallRng::seed_from_u64(1);
    for format in [text_format(), csv_format(b'"'), csv_format(b'\\')]
        .iter()
        .cycle()
        .take(3000)
    {
        let columns = random.random_range(1..4);
        let mut field = || random.random_bool(0.8).then(|| random_text(random, 5));
        let rows: Rows = (0..4)
            .map(|_| (0..columns).map(|_| field()).collect())
            .collect();
        let mut writer = LineWriter::new(format, columns);
        let mut data = Vec::new();
        for row in &rows {
            writer.start_line();
            row.iter()
                .for_each(|field| writer.field(field.as_deref().map(str::as_bytes)));
            data.extend(writer.end_line());
        }
        assert_eq!(
            read(&data, format, random.random_range(1..9)).unwrap(),
            rows
        );
    }
}

#[test]
fn garbage_means_the_same_however_it_is_cut() {
    let random = &mut SmallRng::seed_from_u64(2);
    for format in [text_format(), csv_format(b'"'), csv_format(b'\\')]
        .iter()
        .cycle()
        .take(20_000)
    {
        let data = random_text(random, 12);
        let outcome = |bytes| read(data.as_bytes(), format, bytes).map_err(|error| error.state);
        assert_eq!(outcome(1), outcome(1000), "{data:?}");
    }
}

#[test]
fn escapes_endings_and_markers() {
    let row = |fields: &[&str]| {
        fields
            .iter()
            .map(|field| Some((*field).to_owned()))
            .collect::<Vec<_>>()
    };
    let text = read(b"\\x41\\101\\q\t\\\\N\r\n\\.\r\nignored", &text_format(), 3);
    assert_eq!(text.unwrap(), [row(&["AAq", "\\N"])]);
    let csv = read(b"\\.\n\"a\nb\"c,\"\"\n\\.\n", &csv_format(b'"'), 3);
    assert_eq!(csv.unwrap(), [row(&["\\."]), row(&["a\nbc", ""])]);

    let state = |data: &[u8], format| read(data, &format, 2).unwrap_err().state;
    assert_eq!(
        state(b"a\nb\r\n", text_format()),
        SqlState::BAD_COPY_FILE_FORMAT
    );
    assert_eq!(
        state(b"\"open\n", csv_format(b'"')),
        SqlState::BAD_COPY_FILE_FORMAT
    );
    assert_eq!(
        state(b"\\xff\n", text_format()),
        SqlState::CHARACTER_NOT_IN_REPERTOIRE
    );
}
