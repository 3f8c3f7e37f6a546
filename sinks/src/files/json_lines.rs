//! One JSON object for each row: times as Unix nanoseconds, addresses dotted, tuples as arrays.

use std::io::Write;
use std::net::Ipv4Addr;

use dz_schemas::{Column, Rows, Type};

/// Writes a column's next value.
type Cursor<'a> = Box<dyn FnMut(&mut Vec<u8>) + 'a>;

pub(super) fn encode(rows: &Rows, out: &mut Vec<u8>) {
    let mut cursors: Vec<_> = (rows.specs().enumerate())
        .map(|(nth, (spec, column))| {
            let lead = format!("{}\"{}\":", if nth == 0 { '{' } else { ',' }, spec.name);
            (lead, column.present.iter(), cursor(spec.kind, column))
        })
        .collect();
    for _ in 0..rows.len {
        for (lead, present, cursor) in &mut cursors {
            out.extend(lead.as_bytes());
            if present.next() == Some(&false) { out.extend(b"null") } else { cursor(out) }
        }
        out.extend(b"}\n");
    }
}

fn cursor<'a>(kind: Type, column: &'a Column) -> Cursor<'a> {
    let (mut numbers, mut keys) = (column.numbers.iter().copied(), column.expanded());
    let (mut number, mut digits) = (move || numbers.next().unwrap_or(0), itoa::Buffer::new());
    match kind {
        Type::Time | Type::Unsigned(_) => {
            Box::new(move |out| out.extend(digits.format(number()).as_bytes()))
        }
        Type::Signed(_) => {
            Box::new(move |out| out.extend(digits.format(number() as i64).as_bytes()))
        }
        Type::Addr => {
            let mut latest = (None, Vec::new());
            Box::new(move |out| {
                if let Some(bits) = keys.next().filter(|bits| latest.0 != Some(*bits)) {
                    latest = (Some(bits), Vec::new());
                    let _ = write!(latest.1, "\"{}\"", Ipv4Addr::from_bits(bits));
                }
                out.extend(&latest.1);
            })
        }
        Type::Text | Type::Label => {
            let quoted: Vec<_> = column
                .texts
                .iter()
                .map(|text| serde_json::Value::from(&**text).to_string())
                .collect();
            Box::new(move |out| out.extend(quoted[keys.next().unwrap_or(0) as usize].as_bytes()))
        }
        Type::List(fields) => {
            let mut fields: Vec<_> = fields
                .iter()
                .zip(&column.fields)
                .map(|((_, kind), it)| cursor(*kind, it))
                .collect();
            Box::new(move |out| {
                array(out, number() as usize, |out, _| match &mut fields[..] {
                    [only] => only(out),
                    fields => array(out, fields.len(), |out, nth| fields[nth](out)),
                });
            })
        }
    }
}

fn array(out: &mut Vec<u8>, len: usize, mut item: impl FnMut(&mut Vec<u8>, usize)) {
    out.push(b'[');
    for nth in 0..len {
        out.extend((nth > 0).then_some(b','));
        item(out, nth);
    }
    out.push(b']');
}
