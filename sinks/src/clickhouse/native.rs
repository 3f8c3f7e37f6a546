//! ClickHouse's Native format. It is by column, so text that repeats is sent once in each block.

use dz_schemas::ddl::RETRACTED;
use dz_schemas::{Column, ColumnSpec, Rows, Type};

/// The dictionary is this block's own.
const DICTIONARY_FOLLOWS: u64 = 1 << 9 | 1 << 10;

pub(super) fn encode(rows: &Rows, out: &mut Vec<u8>) {
    varint(out, rows.specs().count() + usize::from(rows.retracted));
    varint(out, rows.len);
    for (spec, column) in rows.specs() {
        // The server turns a dictionary into plain strings where the table has those, and back.
        let kind = match spec.kind {
            Type::Text => Type::Label,
            Type::List([(_, Type::Label)]) => Type::List(&[("element", Type::Text)]),
            kind => kind,
        };
        string(out, spec.name);
        string(out, &ColumnSpec { kind, ..*spec }.sql_type());
        match kind {
            _ if spec.nullable => nullable(out, kind, column),
            _ => values(out, kind, column),
        }
    }
    if rows.retracted {
        [RETRACTED, "UInt8"].into_iter().for_each(|text| string(out, text));
        out.resize(out.len() + rows.len, 1);
    }
}

fn varint(out: &mut Vec<u8>, value: usize) {
    crate::files::varint(out, value as u64);
}

fn string(out: &mut Vec<u8>, text: &str) {
    varint(out, text.len());
    out.extend(text.as_bytes());
}

fn width(kind: Type) -> usize {
    match kind {
        Type::Unsigned(bytes) | Type::Signed(bytes) => bytes,
        _ => 8,
    }
}

fn nullable(out: &mut Vec<u8>, kind: Type, column: &Column) {
    out.extend(column.present.iter().map(|present| u8::from(!present)));
    let (start, width) = (out.len(), width(kind));
    out.resize(start + width * column.present.len(), 0);
    let slots =
        out[start..].chunks_exact_mut(width).zip(&column.present).filter(|(_, present)| **present);
    slots
        .zip(&column.numbers)
        .for_each(|((slot, _), number)| slot.copy_from_slice(&number.to_le_bytes()[..width]));
}

fn values(out: &mut Vec<u8>, kind: Type, column: &Column) {
    let numbers = column.numbers.iter();
    match kind {
        Type::Time | Type::Unsigned(_) | Type::Signed(_) => match width(kind) {
            1 => out.extend(numbers.map(|it| *it as u8)),
            2 => out.extend(numbers.flat_map(|it| (*it as u16).to_le_bytes())),
            4 => out.extend(numbers.flat_map(|it| (*it as u32).to_le_bytes())),
            _ => out.extend(numbers.flat_map(|it| it.to_le_bytes())),
        },
        Type::Addr => runs::<4>(out, column),
        Type::Text => column.expanded().for_each(|key| string(out, &column.texts[key as usize])),
        Type::Label => {
            let narrow = column.texts.len() <= 256;
            let (version, key_type) = (1, if narrow { 0 } else { 2 });
            out.extend(
                [version, DICTIONARY_FOLLOWS | key_type, column.texts.len() as u64]
                    .map(u64::to_le_bytes)
                    .as_flattened(),
            );
            column.texts.iter().for_each(|text| string(out, text));
            out.extend(
                column.runs.iter().map(|(_, times)| u64::from(*times)).sum::<u64>().to_le_bytes(),
            );
            if narrow { runs::<1>(out, column) } else { runs::<4>(out, column) }
        }
        Type::List(fields) => {
            let ends = numbers.scan(0, |end, len| {
                *end += len;
                Some(*end)
            });
            out.extend(ends.flat_map(u64::to_le_bytes));
            fields
                .iter()
                .zip(&column.fields)
                .for_each(|((_, kind), field)| values(out, *kind, field));
        }
    }
}

fn runs<const WIDTH: usize>(out: &mut Vec<u8>, column: &Column) {
    for &(value, times) in &column.runs {
        let bytes: [u8; WIDTH] = std::array::from_fn(|at| value.to_le_bytes()[at]);
        out.extend(std::iter::repeat_n(bytes, times as usize).flatten());
    }
}
