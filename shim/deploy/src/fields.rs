//! The values of `--gpus` and `--mount`, which are one line of CSV.

/// Each `key=value` or lone key, the keys in lower case.
pub fn split(line: &str) -> Vec<(String, Option<String>)> {
    let mut reader = csv::ReaderBuilder::new().has_headers(false).from_reader(line.as_bytes());
    let record = reader.records().flatten().next().unwrap_or_default();
    let pair = |field: &str| match field.split_once('=') {
        Some((key, value)) => (key.trim().to_lowercase(), Some(value.to_owned())),
        None => (field.trim().to_lowercase(), None),
    };
    record.iter().map(pair).collect()
}

pub fn join(fields: impl IntoIterator<Item = String>) -> String {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(fields).expect("memory takes any record");
    let line = writer.into_inner().expect("memory needs no flush");
    String::from_utf8_lossy(&line).trim_end_matches('\n').to_owned()
}
