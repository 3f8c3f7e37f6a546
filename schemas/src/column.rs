//! One column of a batch of rows, in a form that every sink can encode without looking at a row.

use std::net::Ipv4Addr;
use std::sync::Arc;

use dz_wire::{DropScope, PortRole, StampKind};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    /// Unix nanoseconds.
    Time,
    /// With its width in bytes.
    Unsigned(usize),
    Signed(usize),
    Addr,
    Text,
    /// Text with few distinct values.
    Label,
    /// Of single values, or of tuples if there are several fields.
    List(&'static [(&'static str, Type)]),
}

/// Unix nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub u64);

/// An address, where a row needs a default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Addr(u32);

impl From<Ipv4Addr> for Addr {
    fn from(address: Ipv4Addr) -> Self {
        Self(address.to_bits())
    }
}

/// Which of its members are used depends on the column's [`Type`]. None holds a null.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Column {
    /// Integers and times, in two's complement; for a list, the length of each.
    pub numbers: Vec<u64>,
    /// Addresses, or indexes into `texts`, each with how many times it repeats.
    pub runs: Vec<(u32, u32)>,
    pub texts: Vec<String>,
    /// For each row of a nullable column, whether it has a value.
    pub present: Vec<bool>,
    /// The fields of a list's items.
    pub fields: Vec<Column>,
    #[serde(skip)]
    index: HashMap<String, u32>,
}

impl Column {
    #[inline]
    fn push_run(&mut self, value: u32, times: u32) {
        match self.runs.last_mut() {
            Some((latest, len)) if *latest == value => *len += times,
            _ => self.runs.push((value, times)),
        }
    }

    #[inline]
    fn push_text(&mut self, text: &str, times: u32) {
        // An empty string's pointer is to no memory, which makes a vectorised comparison very slow.
        let is_same = |own: &str| own.len() == text.len() && (text.is_empty() || own == text);
        match self.runs.last_mut() {
            Some((latest, len)) if is_same(&self.texts[*latest as usize]) => *len += times,
            _ => {
                let key = self.key_of(text);
                self.runs.push((key, times));
            }
        }
    }

    fn key_of(&mut self, text: &str) -> u32 {
        self.index.get(text).copied().unwrap_or_else(|| {
            self.index.insert(text.into(), self.texts.len() as u32);
            self.texts.push(text.into());
            self.texts.len() as u32 - 1
        })
    }

    #[inline(never)]
    pub(crate) fn pad_with_nulls(&mut self, len: usize) {
        self.present.resize(len, false);
    }

    /// The value of each run, repeated.
    pub fn expanded(&self) -> impl Iterator<Item = u32> {
        self.runs.iter().flat_map(|&(value, times)| std::iter::repeat_n(value, times as usize))
    }

    /// Of a column of single values with no nulls.
    pub(crate) fn select(&self, picked: &[bool]) -> Self {
        let numbers =
            self.numbers.iter().zip(picked).filter(|(_, it)| **it).map(|(number, _)| *number);
        let mut column =
            Self { numbers: numbers.collect(), texts: self.texts.clone(), ..Self::default() };
        self.expanded()
            .zip(picked)
            .filter(|(_, it)| **it)
            .for_each(|(value, _)| column.push_run(value, 1));
        column
    }

    pub(crate) fn clear(&mut self) {
        self.numbers.clear();
        self.runs.clear();
        self.texts.clear();
        self.present.clear();
        self.fields.clear();
        self.index.clear();
    }
}

/// A Rust type that a column can hold.
pub trait Field {
    const TYPE: Type;
    const NULLABLE: bool = false;

    fn push(&self, column: &mut Column);

    /// As row `at` of a batch. Nulls may be left out until the next value, or the batch's end.
    #[inline(always)]
    fn push_at(&self, column: &mut Column, _at: usize) {
        self.push(column);
    }

    fn push_times(&self, column: &mut Column, times: u32) {
        (0..times).for_each(|_| self.push(column));
    }
}

macro_rules! numbers {
    ($($rust:ty: $kind:expr, $value:ident => $number:expr;)*) => {$(
        impl Field for $rust {
            const TYPE: Type = $kind;

            #[inline]
            fn push(&self, column: &mut Column) {
                let $value = *self;
                column.numbers.push($number);
            }
        }
    )*};
}

numbers! {
    bool: Type::Unsigned(1), it => it.into();
    u8: Type::Unsigned(1), it => it.into();
    u16: Type::Unsigned(2), it => it.into();
    u32: Type::Unsigned(4), it => it.into();
    u64: Type::Unsigned(8), it => it;
    i8: Type::Signed(1), it => it as u64;
    i64: Type::Signed(8), it => it as u64;
    // A publisher's stamp can be any 64 bits, and a store's times are signed.
    Time: Type::Time, it => it.0.min(i64::MAX as u64);
}

macro_rules! texts {
    ($($rust:ty: $kind:expr, $value:ident => $text:expr;)*) => {$(
        impl Field for $rust {
            const TYPE: Type = $kind;

            #[inline]
            fn push(&self, column: &mut Column) {
                self.push_times(column, 1);
            }

            #[inline]
            fn push_times(&self, column: &mut Column, times: u32) {
                let $value = self;
                column.push_text($text, times);
            }
        }
    )*};
}

texts! {
    String: Type::Text, it => it;
    &str: Type::Label, it => it;
    Arc<str>: Type::Label, it => it;
    PortRole: Type::Label, it => it.into();
    StampKind: Type::Label, it => it.into();
    Option<DropScope>: Type::Label, it => it.map_or("", Into::into);
    crate::Derivation: Type::Label, it => it.into();
    crate::Listened: Type::Label, it => it.name();
    crate::Reason: Type::Label, it => it.into();
    crate::Uncertainty: Type::Label, it => it.into();
    crate::Verdict: Type::Label, it => it.into();
}

impl Field for Ipv4Addr {
    const TYPE: Type = Type::Addr;

    #[inline]
    fn push(&self, column: &mut Column) {
        column.push_run(self.to_bits(), 1);
    }
}

impl Field for Addr {
    const TYPE: Type = Type::Addr;

    #[inline]
    fn push(&self, column: &mut Column) {
        column.push_run(self.0, 1);
    }
}

macro_rules! nullable {
    ($($rust:ty),*) => {$(
        impl Field for Option<$rust> {
            const TYPE: Type = <$rust>::TYPE;
            const NULLABLE: bool = true;

            #[inline]
            fn push(&self, column: &mut Column) {
                column.present.push(self.is_some());
                self.inspect(|value| value.push(column));
            }

            #[inline(always)]
            fn push_at(&self, column: &mut Column, at: usize) {
                if let Some(value) = self {
                    if column.present.len() < at {
                        column.pad_with_nulls(at);
                    }
                    column.present.push(true);
                    value.push(column);
                }
            }
        }
    )*};
}

nullable!(bool, u8, u16, u32, u64, i8, i64, Time);

impl Field for Vec<u8> {
    const TYPE: Type = Type::List(&[("element", u8::TYPE)]);

    fn push(&self, column: &mut Column) {
        column.numbers.push(self.len() as u64);
        column.fields.resize_with(1, Default::default);
        self.iter().for_each(|value| value.push(&mut column.fields[0]));
    }
}

impl Field for Vec<(PortRole, Ipv4Addr, u16)> {
    const TYPE: Type =
        Type::List(&[("role", Type::Text), ("group", Type::Addr), ("port", u16::TYPE)]);

    fn push(&self, column: &mut Column) {
        column.numbers.push(self.len() as u64);
        column.fields.resize_with(3, Default::default);
        for (role, group, port) in self {
            role.push(&mut column.fields[0]);
            group.push(&mut column.fields[1]);
            port.push(&mut column.fields[2]);
        }
    }
}

impl Field for Vec<crate::Waypoint> {
    const TYPE: Type = Type::List(&[("seq", u64::TYPE), ("send_ns", u64::TYPE)]);

    fn push(&self, column: &mut Column) {
        column.numbers.push(self.len() as u64);
        column.fields.resize_with(2, Default::default);
        for waypoint in self {
            waypoint.seq.push(&mut column.fields[0]);
            waypoint.send_ts.push(&mut column.fields[1]);
        }
    }
}

impl Field for Vec<Arc<str>> {
    const TYPE: Type = Type::List(&[("element", Type::Label)]);

    fn push(&self, column: &mut Column) {
        column.numbers.push(self.len() as u64);
        column.fields.resize_with(1, Default::default);
        self.iter().for_each(|value| value.push(&mut column.fields[0]));
    }
}

impl Field for Vec<(&str, u64)> {
    const TYPE: Type = Type::List(&[("reason", Type::Text), ("count", u64::TYPE)]);

    fn push(&self, column: &mut Column) {
        column.numbers.push(self.len() as u64);
        column.fields.resize_with(2, Default::default);
        for (reason, count) in self {
            reason.push(&mut column.fields[0]);
            count.push(&mut column.fields[1]);
        }
    }
}
