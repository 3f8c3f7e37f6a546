//! One declaration of a layout gives its view and its encoder.

use std::marker::PhantomData;

/// A little-endian integer, or bytes.
pub(super) trait Value {
    fn get(bytes: &[u8]) -> Self;
    fn put(self, bytes: &mut [u8]);
}

impl<const N: usize> Value for [u8; N] {
    #[inline(always)]
    fn get(bytes: &[u8]) -> Self {
        std::array::from_fn(|at| bytes[at])
    }

    fn put(self, bytes: &mut [u8]) {
        bytes[..N].copy_from_slice(&self);
    }
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Value for $integer {
            #[inline(always)]
            fn get(bytes: &[u8]) -> Self {
                Self::from_le_bytes(Value::get(bytes))
            }

            fn put(self, bytes: &mut [u8]) {
                self.to_le_bytes().put(bytes);
            }
        }
    )*};
}

integers!(u8, i8, u16, u32, u64, i64);

/// Sets the fields of a message that was just appended. The rest stay zero.
pub struct Encoder<'a, M> {
    pub(super) bytes: &'a mut [u8],
    layout: PhantomData<M>,
}

impl<'a, M> Encoder<'a, M> {
    pub(super) fn append(out: &'a mut Vec<u8>, type_id: u8, len: usize) -> Self {
        let start = out.len();
        out.extend([type_id, len as u8]);
        out.resize(start + len, 0);
        Self::over(&mut out[start..])
    }

    pub(super) fn over(bytes: &'a mut [u8]) -> Self {
        Self { bytes, layout: PhantomData }
    }

    /// Sets the flag that marks a snapshot's messages.
    pub fn in_snapshot(&mut self) -> &mut Self {
        self.bytes[2] |= 1;
        self
    }
}

/// `Name = type id, length { offset field: type, … }`. Offsets count the message header.
macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident = $type_id:literal, $len:literal { $($at:literal $field:ident: $kind:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub struct $name<'a>(&'a [u8; $len]);

        impl<'a> $name<'a> {
            pub const LEN: usize = $len;

            /// `None` if it is too short. Fields that were appended are ignored.
            #[inline(always)]
            pub fn new(message: &'a [u8]) -> Option<Self> {
                message.first_chunk().map(Self)
            }

            pub fn encode(out: &mut Vec<u8>) -> $crate::message::Encoder<'_, $name<'static>> {
                $crate::message::Encoder::append(out, $type_id, $len)
            }

            $(
                #[inline(always)]
                pub fn $field(self) -> $kind {
                    $crate::message::layout::Value::get(&self.0[$at..])
                }
            )*
        }

        impl $crate::message::Encoder<'_, $name<'static>> {$(
            pub fn $field(&mut self, value: $kind) -> &mut Self {
                const { assert!($at + size_of::<$kind>() <= $len) };
                $crate::message::layout::Value::put(value, &mut self.bytes[$at..]);
                self
            }
        )*}
    )*};
}
pub(super) use layouts;
